"""The reward `math`: which answer a reply states, and whether that is the row's."""

# ruff: noqa: RUF001  # replies use these characters

import json
import random
import re

import pytest

from paddle_post.rewards.math_checker import Attempt, verdict
from tests.rewards.test_built_in import totals
from tests.shared_data import shared_file

# Each pays for 18, and for no other number that it mentions.
STATES_18 = [
    '{"final_answer": "18", "steps": 20}',
    '<answer type="int">18</answer>\nChecked 20 times.',
    "<final-answer>18</final-answer> in 20 steps",
    "18\n\nExplanation: she keeps 2 of the 20.",
    "<think>Six threes, not 20.</think><answer>18</answer>",
    "<reasoning>There are 20 eggs.</reasoning><answer>18</answer>",
    "<reasoning>The answer is 20.</reasoning>\nShe has 18.",
    "<answer>\nShe makes $18 a day.\n</answer>",
    "<answer>\\boxed{18}</answer>\nThat took 20 steps.",
    "<start_working_out>20<end_working_out><SOLUTION>18</SOLUTION>",
    "I put it in <answer> tags, after 20 tries: <answer>18</answer>",
    "<answer>20</answer> That is wrong. <answer>18</answer>",
    "<|begin_of_box|>18<|end_of_box|> of 20",
    "答案是18。",
    "先算 16 + 4 = 20 个。\n答：一共18元。",
    "先算20个，所以一共是１８元。",
    "最终答案为：**18**，共20步。",
    "The answer is 20 eggs, at 2 each.\n#### 18",
    "####18",
    "#### 20. Find the price\nIt is 18.",
    "#### Step 20\nIt is 18.",
    "20 eggs\n### Final Answer\n\n18",
    "20 eggs\n**Final Answer:** $18.00",
    "20 eggs\n**Answer**: 18 dollars",
    "Answer: She has 20 eggs.\nShe sells them for 18 dollars.",
    "Answer: 16 + 4 = 20 eggs.\n20 - 2 = 18 dollars.",
    "The answer is 18, since 20 - 2 = 18 and 9 + 11 = 20.",
    "The answer should be 18, as it is below 20.",
    "The answer is: 18\nI checked it 20 times.",
    "The answer is 20. Wait, it is 18.",
    "The answer is not 20, it is 18.",
    "It is 18, not 20.",
    "Final Answer: The final answer is $18$. I hope it is correct.",
    "\\boxed{20}, no wait, it is \\boxed{18}",
    "\\boxed{20}\nFinal answer: 18",
    "\\[\n\\boxed{18}\n\\]\nCheck: 18 + 2 = 20. The answer is correct.",
    "$\\boxed{\\$18}$",
    "\\boxed{18 \\text{ dollars}}",
    "\\boxed{18 dollars}",
    "\\boxed{\\text{18 eggs}}",
    "\\boxed{\\textbf{(B)}\\ 18}",
    "\\boxed{x = 18}",
    "\\boxed{18^\\circ}",
    "\\boxed{18\\,\\mathrm{cm}^2}",
    "\\boxed{\\dfrac{36}{2}}",
    "\\boxed{18} or \\boxed{18.0}",
    "$\\boxed 18$",
    "\\[ 5 \\times 4 = 20 \\]\nWith the discount they cost \\$18.",
    "It was $20 and now it is $18.",
    "So she pays $20 - $2 = $18.",
    "So 20-2=<<20-2=18>>18 eggs",
    "She earns **$18** from her 20 eggs.",
    "Therefore, she earns **$18**.\n\nThat took 20 steps.",
    "<reasoning>It may be 20.<answer>18</answer>",
    "She earns 18 dollars (20 less the tax).",
    "She earns 18 dollars.\n\nCheck: 18 + 2 = 20",
    "After 20 it rose by 18%.",
    "From 20 the rope shrank to 18m.",
    "It is an 18-hour trip.",
    "Of 20 she came 18th!",
    "20 eggs\n- 18",
    '{"steps": 20, "answer": 18}',
    '{"answer": "18", "steps": 20}',
    "20 eggs\nA: 18",
    "18",
    "18 km",
    "**18**",
]
STATES_NOTHING = [
    "\\boxed{18}, no wait, it is \\boxed{",
    "\\boxed{18",
    "\\boxed{18} \\boxed{}",
    "<answer>18",
    "<reasoning>It is 18",
    "<reasoning>It is 18.</reasoning>",
    "It is 18. <answer></answer>",
    "9 * 2 = 18. The answer is",
    "9 * 2 = 18\n####",
    "9 * 2 = 18.\nAnswer: unknown",
    "The answer is not 18.",
    "The answer is 18 or 20.",
    "The answer is 18 dollars, or maybe 20 dollars.",
    "The answer is 18. Or perhaps 20.",
    "It is between 18 and 20.",
    "It could be 20, 19 or 18.",
    "#### 18, 20",
    "<answer>20 18</answer>",
    "<answer>20</answer><answer>18</answer>",
    "$\\boxed{20}$ or $\\boxed{18}$",
    "$\\boxed{18}$ or 20",
    "\\boxed{18, 20}",
    "\\boxed{18 \\text{ or } 20}",
    "\\boxed{x = 20 \\text{ or } x = 18}",
    "答案是18或20。",
    "Answer: 18\\pi",
    "Answer: 18x",
    "Answer: 18 million",
    "The answer is -18.",
    "The answer is 1/18.",
    "\\boxed{x > 18}",
    "",
]
# The row's answer, replies that equal it, and replies that do not.
VALUES = [
    (r"1.6 \times 10^{-19}", ["1.6e-19", "1.6 × 10⁻¹⁹", "1.6 x 10^-19"], [r"3.2 \times 10^{-19}", "0.0", "0"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}"]),
    (r"(1, \frac{1}{2^{99}})", ["(1, 2^{-99})"], ["(1, 2^{-98})"]),
    ("1e-3", ["0.001", r"\frac{1}{1000}"], ["0.0010001"]),
    ("1e-05", ["0.00001", "10^{-5}"], ["0.0000101"]),
    (r"\$18", [r"\$18", "18"], ["19"]),
    ("-5", ["−5", "-$5", "x = -5"], ["5"]),
    ("1,200", ["1200", "1{,}200", r"1,\!200", "$1,200.00", "1.2 thousand"], ["200", "1.2"]),
    ("180000", ["18万"], ["18"]),
    (r"2\sqrt{3}", [r"2\sqrt{3}", r"\sqrt{12}", "2√3", "2*sqrt(3)", r"2 \sqrt 3"], ["2", "3", "3.464102"]),
    (r"2\pi", [r"2\pi", "2π", "2*pi"], ["2"]),
    (r"\frac{1}{3}", ["1/3", r"0.\overline{3}", r"\frac13 \approx 0.33"], ["0.33", "0.333333"]),
    ("0.3333333333333333", ["1/3"], ["0.333"]),
    ("1.5", ["1 1/2", r"1\frac{1}{2}", "3/2", "1½"], ["1/2"]),
    ("0.25", ["25%", ".25"], ["25", "0.26"]),
    (r"25\%", ["25 percent", "25", "0.25"], ["0.25%"]),
    (r"5 \text{ cm}", ["5", "5 cm", "5cm"], ["5 km", r"5 \text{ m}"]),
    ("4t", ["4t", "2t + 2t"], ["4"]),
    ("x^2 + 2x + 1", ["(x+1)^2", "x² + 2x + 1", "x**2 + 2*x + 1"], ["x^2 + 1"]),
    ("y = 2x + 3", ["y = 3 + 2x"], ["y = 2x"]),
    ("2, 3", ["3, 2", "2 and 3", "x = 2 or x = 3"], ["2", "2, 3, 4"]),
    ("(1, 2)", [r"\left(1,2\right)"], ["(2, 1)"]),
    (r"[0, \infty)", ["[0, ∞)"], [r"(0, \infty)"]),
    ("3 + 4i", ["4i + 3"], ["3 - 4i"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}"], ["2"]),
    ('["18"]', ["18"], ["19"]),
    (r"Add 3 and 4 to get $\boxed{7}$, in 2 steps.", ["7"], ["2"]),
    ("B", ["B", "(B)", r"\text{B}", "b", "B) 18", "**B**"], ["A", "C", "A or B", "(A), (B)"]),
    ("(A)", ["A"], ["B"]),
]
FORMS = {
    "boxed": "{working}\nSo the result is $\\boxed{{{answer}}}$.",
    "hashes": "{working}\n#### {answer}",
    "think and tags": "<think>\n{working}\n</think>\n<answer>{answer}</answer>",
    "reasoning and tags": "<reasoning>\n{working}\n</reasoning>\n<answer>\n{answer}\n</answer>",
    "answer is": "{working}\nThe answer is {answer}.",
    "label": "{working}\n\nAnswer: ${answer}",
    "label first": "Answer: {answer}\n\nExplanation:\n{working}",
    "heading": "{working}\n\n### Final Answer\n**{answer}**",
    "bold": "{working}\nTherefore, that makes **{answer} dollars** in total.",
    "sentence": "{working} So she ends with {answer} of them.",
    "last line": "{working}\n{answer}",
    "chinese": "{working}\n所以，答案是{answer}。",
    "json": '{{"reasoning": {quoted}, "answer": "{answer}"}}',
}


def test_the_stated_answer_counts_and_the_working_does_not():
    assert [reply for reply in STATES_18 if [verdict(Attempt(reply, one)) for one in ("18", "20")] != [1, 0]] == []


def test_a_hedged_denied_or_unfinished_answer_is_wrong():
    assert [reply for reply in STATES_NOTHING if any(verdict(Attempt(reply, one)) for one in ("18", "20"))] == []


@pytest.mark.parametrize("form", ["\\boxed{{{}}}", "<answer>{}</answer>", "Answer: {}", "The answer is {}."])
def test_values_are_read_whole_and_compared_exactly(form):
    cases = [(answer, one, one in right) for answer, right, wrong in VALUES for one in (*right, *wrong)]
    assert [case for case in cases if verdict(Attempt(form.format(case[1]), case[0])) != case[2]] == []


def test_a_reply_that_was_cut_off_needs_a_finished_answer():
    cases = {"So 9 * 2 = 18": 0, "#### 18": 0, "#### 18\nNext, 20": 1, "\\boxed{18} and then": 1, "Answer: so 18": 0}
    assert {reply: verdict(Attempt(reply, "18", is_whole=False)) for reply in cases} == cases


def test_a_number_that_repeats_the_question_is_not_the_answer():
    reply, question = "So she earns 18 dollars in 3 days.", "What does she earn in 3 days?"
    assert [verdict(Attempt(reply, answer, question)) for answer in ("18", "3")] == [1, 0]


def test_any_text_gets_a_verdict():
    pieces = [
        *re.findall(r"\\?\w+|\W", " ".join(STATES_18 + STATES_NOTHING)),
        "$",
        "\\(",
        "\\)",
        "<answer>",
        "\\boxed{",
    ]
    rng = random.Random(0)
    for _ in range(2000):
        reply = "".join(rng.choices(pieces, k=rng.randrange(30)))
        assert verdict(Attempt(reply, rng.choice(["918273", "J"]), is_whole=rng.random() < 0.8)) == 0


@pytest.mark.thorough
def test_gsm8k_in_each_common_form():
    """A wrong answer is another number of the working, or a near one. The right number is in the working too."""
    rows = list(map(json.loads, shared_file("data/gsm8k_test.jsonl").read_text().splitlines()))[:500]
    rng, paid = random.Random(0), {}
    for name, form in FORMS.items():
        counts = [0, 0]
        for row in rows:
            working, right = re.sub("<<.*?>>", "", row["answer"]).split("\n#### ")
            number = int(right.replace(",", ""))
            wrong = rng.choice(sorted({number + 1, number * 10 + 5, *map(int, re.findall(r"\d+", working))} - {number}))
            for place, answer in enumerate((right, wrong)):
                reply = form.format(working=working, quoted=json.dumps(working), answer=answer)
                counts[place] += verdict(Attempt(reply, row["answer"], row["question"]))
        paid[name] = counts
    print(paid)
    assert {name: counts for name, counts in paid.items() if counts[0] < 495 or counts[1] > 5} == {}


def test_it_agrees_with_the_labels_of_solutions_that_models_wrote():
    rows = list(map(json.loads, shared_file("data/gsm8k_model_solutions.jsonl").read_text().splitlines()))
    solutions = [(row["ground_truth"], one) for row in rows for one in row.values() if isinstance(one, dict)]
    rewards = totals("math", [(one["solution"], answer) for answer, one in solutions])
    right, wrong = (rewards[[one["is_correct"] is label for _, one in solutions]] for label in (True, False))
    print(right.sum(), len(right), wrong.sum(), len(wrong))
    assert right.mean() >= 0.99 and wrong.mean() <= 0.01
