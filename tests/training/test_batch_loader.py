import jax
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.core.data_spec import Examples
from jaxdigits.distributed.sharding import make_mesh
from jaxdigits.training import batch_loader
from jaxdigits.training.batch_loader import BatchLoader, shuffle_into_batches
from tests.support.training import fit

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (70, 6, 6, 1), np.uint8), RNG.integers(0, 3, 70, np.int32)
BATCH_SIZE = 8


def force_streaming(monkeypatch):
    """Stream all data, in buffers of three steps."""
    monkeypatch.setattr(batch_loader, "_BUFFER_BYTES", 3 * BATCH_SIZE * IMAGES[0].nbytes)
    monkeypatch.setenv("JAXDIGITS_RESIDENT_MB", "0")


def build_loader(x=IMAGES):
    return BatchLoader(Examples(x, LABELS, np.arange(9, 70)), BATCH_SIZE, 0, make_mesh(jax.devices("cpu")[:4]), 8, {})


def get_batch(loader, step):
    data, batch_indices, steps = loader.get_buffer(step)
    indices = steps.index(step) if batch_indices is None else np.asarray(batch_indices)[steps.index(step)]
    return [np.asarray(values)[indices] for values in (data.x, data.y)]


def test_shuffle_covers_every_index_in_new_order_each_pass():
    indices = np.arange(5, 26)
    first, second = (shuffle_into_batches(indices, BATCH_SIZE, 0, pass_index) for pass_index in (0, 1))
    assert first.shape == (3, BATCH_SIZE)
    assert sorted(first.ravel()[:21]) == sorted(second.ravel()[:21]) == list(indices)
    assert not np.array_equal(first, second)


def test_shuffle_fills_batch_larger_than_data():
    (batch,) = shuffle_into_batches(np.arange(5, 8), BATCH_SIZE, 0, 0)
    assert (len(batch), set(batch)) == (BATCH_SIZE, {5, 6, 7})


def test_streamed_batches_match_resident_batches_from_any_step(monkeypatch):
    resident = build_loader()
    force_streaming(monkeypatch)
    streamed = build_loader(np.asfortranarray(IMAGES))
    assert (resident.is_streaming, streamed.is_streaming) == (False, True)
    for step in [0, *range(7, 20), 4]:  # a resumed run starts at any step
        np.testing.assert_equal(get_batch(streamed, step), get_batch(resident, step))


def test_streamed_buffer_is_sharded_across_devices(monkeypatch):
    force_streaming(monkeypatch)
    shards = build_loader().get_buffer(7).data.x.addressable_shards
    assert [shard.data.shape for shard in shards] == [(3, BATCH_SIZE // 4, 36)] * 4


def test_loader_streams_data_above_resident_limit():
    x = np.broadcast_to(np.uint8(0), (70, 2**21))  # 147 MB on each of four devices
    assert build_loader(x).is_streaming


@pytest.mark.parametrize("device_count", [1, 4])
def test_streaming_from_memory_map_gives_same_weights(device_count, monkeypatch, tmp_path):
    model = (jd.Dense(8), jd.Dropout(0.2))
    recipe = jd.Recipe(model=model, augment=jd.Augment(shift=0.2), batch_size=BATCH_SIZE, epochs=2)
    resident = fit(recipe, jd.Dataset(IMAGES, LABELS), devices=device_count, platform="cpu")
    force_streaming(monkeypatch)
    np.save(tmp_path / "x.npy", IMAGES)
    streamed = fit(recipe, jd.Dataset(np.load(tmp_path / "x.npy", "r"), LABELS), devices=device_count, platform="cpu")
    assert streamed.weights_sha256 == resident.weights_sha256


def test_loader_rejects_invalid_resident_limit(monkeypatch):
    monkeypatch.setenv("JAXDIGITS_RESIDENT_MB", "2GB")
    with pytest.raises(jd.UserError, match=r"JAXDIGITS_RESIDENT_MB.*'2GB'"):
        build_loader()
