"""The parameters that a layout leaves with each pipeline stage, for estimates of memory. Never imports Paddle."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from paddle_post.models.block_specs import EMBEDDING, HEAD, LayerSpec, LinearSpec, Part
from paddle_post.models.parameters import Parameter, ParameterTable
from paddle_post.models.spec import ModelSpec
from paddle_post.parallel.layout import Layout


class Unit(NamedTuple):
    """The embedding, a layer or the head. Its matrices are gathered and reduced together."""

    parameters: tuple[Parameter, ...]
    layer: LayerSpec | None = None


class Stage(NamedTuple):
    number: int
    units: list[Unit]
    parameters: Counter[Parameter]
    has_head: bool
    tied: Parameter | None  # the table that is both the embedding and the head

    @property
    def layers(self) -> list[LayerSpec]:
        return [unit.layer for unit in self.units if unit.layer]

    def total(self, size: Callable[[Parameter], float]) -> float:
        return sum(size(parameter) * count for parameter, count in self.parameters.items())

    def moment_bytes(self, layout: Layout, each: int) -> float:
        """The bytes of AdamW's two moments on one rank, where a parameter's take `each`."""
        return self.total(lambda parameter: each * parameter.size * parameter.trains * layout.share_of(parameter, 1))


def stages_of(spec: ModelSpec, table: ParameterTable, layout: Layout) -> list[Stage]:
    embedding, *layers, head = _units(spec, table)
    for index, (parameters, layer) in enumerate(layers[: layout.whole_gradient_layers]):
        layers[index] = Unit(tuple(each._replace(has_whole_gradient=True) for each in parameters), layer)
    runs, stages = layout.layer_runs(len(layers)), []
    for number in range(layout.pipeline):
        is_first, is_last = number == 0, number == layout.pipeline - 1
        units = [layers[index] for run in runs[number :: layout.pipeline] for index in run]
        units = [embedding] * is_first + units + [head] * is_last
        counts = Counter(parameter for unit in units for parameter in unit.parameters)
        tied = embedding.parameters[0] if spec.tied and (is_first or is_last) else None
        if tied and is_first and is_last:
            counts[tied] -= 1
        stages.append(Stage(number, units, counts, is_last, tied))
    return stages


@cache
def _units(spec: ModelSpec, table: ParameterTable) -> tuple[Unit, ...]:
    """The model's units in the order of a pass. A tied head repeats the embedding's table."""

    def of_parts(*parts: Part) -> Iterator[Parameter]:
        for part in parts:
            yield from table.of_linear(part).values() if isinstance(part, LinearSpec) else [table.of_tensor(part)]

    if spec.reward_head:
        head = table.of_tensor(spec.score)._replace(is_summed=False)  # every rank computes all of its gradient
    else:
        head = table.of_vocabulary(spec, EMBEDDING if spec.tied else HEAD)
    layers = (Unit(tuple(of_parts(*layer.parts())), layer) for layer in spec.layers)
    tables = (table.of_vocabulary(spec, name) for name in spec.input_tables)
    embedding = Unit((*tables, *of_parts(*(spec.layer_embeddings.parts() if spec.layer_embeddings else ()))))
    return embedding, *layers, Unit((*of_parts(spec.final_norm), head))
