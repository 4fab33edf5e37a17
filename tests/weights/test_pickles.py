import os
import pickle
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest

from paddle_post.common.errors import InputError
from paddle_post.weights.paddlenlp.pickles import read_pickle
from tests.weights.helpers import assert_same, convert, sample, shards


@pytest.mark.parametrize("protocol", [3, 4])
def test_arrays_are_read_by_region_in_either_memory_order(protocol, tmp_path):
    values = np.random.default_rng(0).random((300, 200), np.float32)
    arrays = OrderedDict(rows=values, columns=np.asfortranarray(values), half=values.astype(np.float16), few=values[:3])
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(arrays, protocol))
    found = read_pickle(tmp_path / "a.pdparams")
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name].read((slice(1, 250), slice(7, 9))), array[1:250, 7:9])


def test_a_nested_tensor_is_read_without_its_name(tmp_path):
    class SavedTensor:  # as Paddle pickles the master weights inside an optimizer's state
        def __reduce__(self):
            return tuple, (("linear_0.w_0_fp32_master_0", np.arange(3, dtype=np.float32)),)

    (tmp_path / "a.pdopt").write_bytes(pickle.dumps({"master_weights": {"linear_0.w_0": SavedTensor()}}, 4))
    assert read_pickle(tmp_path / "a.pdopt")["master_weights"]["linear_0.w_0"].read().tolist() == [0, 1, 2]


def test_opening_loads_no_array(tmp_path):
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"weight": np.ones((2000, 1000), np.float32)}, 4))
    tracemalloc.start()
    found = read_pickle(tmp_path / "a.pdparams")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["weight"].shape == (2000, 1000) and peak < 10**6


def test_a_pickle_that_calls_a_function_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pdparams").write_bytes(pickle.dumps({"weight": MakesFolder()}, 4))
    with pytest.raises(InputError, match=r"a\.pdparams refers to \w+\.mkdir"):
        read_pickle(tmp_path / "a.pdparams")
    assert not (tmp_path / "made").exists()


def test_a_cut_off_pickle_is_named(tmp_path):
    whole = (sample("llama_pdparams") / "model_state.pdparams").read_bytes()
    for length in (*range(0, 200, 7), len(whole) // 2, len(whole) - 1):
        (tmp_path / "a.pdparams").write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"a\.pdparams is damaged"):
            read_pickle(tmp_path / "a.pdparams")


@pytest.mark.filterwarnings("ignore:numpy.core")
@pytest.mark.parametrize(("name", "size", "files"), [("llama", "5GB", 1), ("llama_bf16", "20KB", 3)])
def test_written_pickles_load_in_python_and_convert_back(name, size, files, tmp_path):
    folder = convert(sample(name), tmp_path / "pickled", "paddlenlp", "--pdparams", "--max_shard_size", size)
    parts = [pickle.loads(path.read_bytes()) for path in folder.glob("*.pdparams")]
    assert len(parts) == files
    assert_same({key: array for part in parts for key, array in part.items()}, shards(sample(name)))
    assert_same(shards(convert(folder, tmp_path / "back", "paddlenlp")), shards(sample(name)))
