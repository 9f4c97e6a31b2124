import dataclasses
import re

import pytest

from torusplan.planner.base.errors import PlanError
from torusplan.planner.hardware.chips import CHIPS
from torusplan.planner.hardware.machine import Machine, assumed_machine, slice_shapes


@pytest.mark.parametrize(
    ("name", "wrap", "tflops", "gib", "memory_gbps", "link_gbps", "devices"),
    [
        ("tpu-v4:4x4x8", (True, True, True), 275, 32, 1200, 45, 128),
        ("tpu-v5p:2x4x4", (False, False, False), 459, 95, 2765, 90, 32),
        ("tpu-v5e:8x16", (False, True), 197, 16, 819, 45, 128),
        ("tpu-v5e:4x4", (False, False), 197, 16, 819, 45, 16),
        ("tpu-v6e:16x16", (True, True), 918, 32, 1638, 90, 256),
        ("tpu-7x:4x4x4", (True, True, True), 2307, 192, 7380, 90, 128),
    ],
)
def test_presets(name, wrap, tflops, gib, memory_gbps, link_gbps, devices):
    machine = Machine.parse(name)
    assert (machine.name, machine.wrap, machine.num_devices) == (name, wrap, devices)
    assert (machine.flops, machine.memory_bytes) == (tflops * 1e12, gib * 2**30)
    assert machine.memory_bandwidth == memory_gbps * 1e9
    assert machine.link_bandwidth == link_gbps * 1e9
    assert name in str(machine)


def test_a_7x_device_is_half_a_chip():
    machine = Machine.parse("tpu7x:2x2x1")
    assert (machine.num_chips, machine.num_devices) == (4, 8)
    assert machine.device_memory_bytes == 96 * 2**30
    assert (machine.device_flops, machine.device_memory_bandwidth) == (1153.5e12, 3690e9)


@pytest.mark.parametrize("name", ["TPU-V5P:4X4X4", "v5p:4\u00d74\u00d74", " tpu-v5p: 4 x 4 x 4 "])
def test_spellings(name):
    assert Machine.parse(name) == Machine.parse("tpu-v5p:4x4x4")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tpu-v5pp:4x4x4", "Did you mean 'tpu-v5p'"),
        ("v5-8", "Did you mean 'tpu-v5p' or 'tpu-v5e'"),
        ("abacus:4x4", "The presets are tpu-v4"),
        ("tpu-v5e:4x4x4", "has 2 axes"),
        ("tpu-v4:4x4", "has 3 axes"),
        ("tpu-v5e:0x4", "positive"),
        ("tpu-v5e:4x", "chip:shape"),
        ("tpu-v5p", "chip:shape"),
        ("tpu-v5e:4x16", "no tpu-v5e slice of shape 4x16. Nearest: 'tpu-v5e:8x8'"),
        ("tpu-v5p:3x4x4", "Nearest: 'tpu-v5p:2x4x4', 'tpu-v5p:4x4x4'"),
        ("tpu-v5p:2x4x8", "Nearest: 'tpu-v5p:4x4x4'"),
        ("tpu-v4:16x16x32", "'2 x tpu-v4:16x16x16'"),
        ("tpu-v6e:999999999x999999999", "several slices"),
        ("v5p-100", r"counts cores.*'v5p-64' \(2x4x4\) and 'v5p-128'"),
        ("v5p-129", "no slice 'v5p-129'"),
        ("v6e-512", "'2 x tpu-v6e:16x16'"),
        ("h100:12", "'gpu-h100:1x8' and 'gpu-h100:2x8'"),
        ("h100:2x16", "'gpu-h100:4x8'"),
        ("h10:8", "Did you mean 'gpu-h100'"),
        ("0 x v5p-8", "several slices"),
        ("ring:2x4", "one axis"),
        (64, "expected a Machine"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(PlanError, match=message):
        Machine.parse(name)


def test_defaults_are_v5p_and_replace_checks_again():
    family = {"chip": "v5p", "matrix_tile": 128, "int8_flops": 918e12}
    family |= {"matmul_efficiency": 0.96, "attention_efficiency": 0.62, "memory_efficiency": 0.6}
    machine = dataclasses.replace(Machine([4, 4, 4]), name="tpu-v5p:4x4x4", **family)
    assert {machine} == {Machine.parse("tpu-v5p:4x4x4")}
    changed = dataclasses.replace(machine, wrap=False, memory_bytes="1GiB")
    assert (changed.wrap, changed.memory_bytes) == ((False,) * 3, 2**30)
    with pytest.raises(PlanError, match="flops"):
        dataclasses.replace(machine, flops=0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        machine.flops = 1.0


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("shape", ()),
        ("shape", (2, -2)),
        ("shape", (2.0, 2)),
        ("shape", "2x2"),
        ("wrap", (True,)),
        ("wrap", "no"),
        ("flops", float("nan")),
        ("memory_bytes", 0),
        ("memory_bandwidth", "fast"),
        ("link_bandwidth", float("inf")),
        ("hop_latency", -1e-6),
        ("launch_latency", True),
        ("devices_per_chip", 0),
        ("devices_per_chip", 1.5),
        ("link_bandwidth", (1e9,)),
        ("link_bandwidth", (1e9, 0)),
        ("hop_latency", "1us"),
        ("switch", 1),
        ("link_efficiency", 70),
        ("matrix_tile", 0),
        ("int8_flops", -1),
        ("chip", "abacus"),
    ],
)
def test_bad_figures_are_named(field, value):
    with pytest.raises(PlanError, match=field):
        Machine(**{"shape": (2, 2), field: value})


@pytest.mark.parametrize(("shape", "wraps"), [((16, 4), True), ((8, 1), True), ((2, 4), False)])
def test_the_assumed_machine_wraps_as_v5p_does(shape, wraps):
    assert assumed_machine(shape).shape == shape
    assert assumed_machine(shape).wrap == (wraps, wraps)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("v5p-128", "tpu-v5p:4x4x4"),
        ("tpu-v5p-3072", "tpu-v5p:8x12x16"),
        ("v5p-17920", "tpu-v5p:16x20x28"),
        ("v4-32", "tpu-v4:2x2x4"),
        ("v5litepod-16", "tpu-v5e:4x4"),
        ("v6e-1", "tpu-v6e:1x1"),
        ("tpu7x-128", "tpu-7x:4x4x4"),
        ("7x-8", "tpu-7x:2x2x1"),
        ("7x:2x2x2", "tpu-7x:2x2x2"),
        ("tpu7x-4x4x8", "tpu-7x:4x4x8"),
        ("v5e:4x2", "tpu-v5e:4x2"),
        ("2xv5p-128", "2 x tpu-v5p:4x4x4"),
        ("4 * 7x-8", "4 x tpu-7x:2x2x1"),
        ("1 x v5e-8", "tpu-v5e:2x4"),
        ("H100:1x8", "gpu-h100:8"),
        ("h200-32", "gpu-h200:4x8"),
        ("2 x a100-40gb-4", "gpu-a100-40gb:2x4"),
        ("ring-6", "ring:6"),
    ],
)
def test_names_read_back(spelling, name):
    machine = Machine.parse(spelling)
    assert (machine.name, machine) == (name, Machine.parse(name))


def test_slices_and_nodes_are_joined_by_a_switch():
    slices = Machine.parse("2 x tpu-v5e:8x16")
    assert (slices.shape, slices.wrap) == ((2, 8, 16), (False, False, True))
    assert (slices.switch, slices.link_bandwidth) == ((True, False, False), (3.125e9, 45e9, 45e9))
    nodes = Machine.parse("gpu-h100:4x8")
    assert (nodes.shape, nodes.switch, nodes.link_bandwidth) == ((4, 8), True, (50e9, 450e9))
    assert "50 / 450 GB/s" in str(nodes)


def test_link_figures_read_back_as_given():
    machine = Machine((2, 4), link_bandwidth=[1e9, 2e9], hop_latency=3e-6, switch=(True, False))
    assert (machine.link_bandwidth, machine.hop_latency) == ((1e9, 2e9), 3e-6)
    assert machine.links == ((1e9, 3e-6, False, True, 1), (2e9, 3e-6, True, False, 1))
    assert (machine.matrix_tile, machine.int8_flops, machine.chip) == (1, None, None)


@pytest.mark.parametrize(
    ("chip", "chips", "names"),
    [
        ("v5p", 512, ["tpu-v5p:8x8x8", "tpu-v5p:4x8x16", "tpu-v5p:4x4x32"]),
        ("v4", 16, ["tpu-v4:2x2x4"]),
        ("v6e", 64, ["tpu-v6e:8x8"]),
        ("v5e", 1024, ["4 x tpu-v5e:16x16"]),
        ("h100", 32, ["gpu-h100:4x8"]),
    ],
)
def test_slice_shapes(chip, chips, names):
    assert slice_shapes(chip, chips) == [Machine.parse(name) for name in names]


@pytest.mark.parametrize(
    ("chip", "chips", "slices", "names"),
    [
        ("v5p", 256, 4, ["4 x tpu-v5p:4x4x4"]),
        ("v5p", 768, 3, ["3 x tpu-v5p:4x8x8", "3 x tpu-v5p:4x4x16"]),
        ("v5e", 16, 1, ["tpu-v5e:4x4"]),
        ("h100", 32, 8, ["gpu-h100:8x4"]),
    ],
)
def test_chips_are_divided_among_slices(chip, chips, slices, names):
    assert slice_shapes(chip, chips, slices) == [Machine.parse(name) for name in names]


def test_an_impossible_chip_count_names_the_nearest():
    with pytest.raises(PlanError, match=r"64 \(4x4x4\) or 128 \(4x4x8\)"):
        slice_shapes("v5p", 96)


def test_a_chip_gives_the_default_figures_of_any_shape():
    machine = Machine((3, 5), chip="v5e", memory_bytes="1GiB")
    assert (machine.flops, machine.link_bandwidth, machine.memory_bytes) == (197e12, 45e9, 2**30)


@pytest.mark.parametrize(
    ("chip", "tflops", "memory_bytes", "memory_gbps", "link_gbps"),
    [
        ("a100-40gb", 312, 42_331_013_120, 1555.2, 300),
        ("a100", 312, 85_100_068_864, 2039.04, 300),
        ("h100", 990, 84_942_979_072, 3352.32, 450),
        ("h200", 990, 151_397_597_184, 4800, 450),
        ("b200", 2250, 191_514_411_008, 7672.32, 900),
    ],
)
def test_gpus_have_the_memory_of_xlas_target_configs(
    chip, tflops, memory_bytes, memory_gbps, link_gbps
):
    machine = Machine.parse(f"{chip}-8")
    assert (machine.flops, machine.memory_bytes) == (tflops * 1e12, memory_bytes)
    assert machine.memory_bandwidth == pytest.approx(memory_gbps * 1e9)
    assert machine.link_bandwidth == link_gbps * 1e9


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("B200-64", "gpu-b200:8x8"),
        ("tpu-v5p-slice:4x4x4", "tpu-v5p:4x4x4"),
        ("tpu-v4-podslice:2x2x2", "tpu-v4:2x2x2"),
        ("tpu-v5-lite-podslice:2x4", "tpu-v5e:2x4"),
        ("tpu-v5-lite-device:2x2", "tpu-v5e:2x2"),
        ("tpu-v6e-slice:4x4", "tpu-v6e:4x4"),
        ("TPU v6 lite:2x4", "tpu-v6e:2x4"),
        ("nvidia-tesla-a100:8", "gpu-a100-40gb:8"),
        ("nvidia-a100-80gb:8", "gpu-a100:8"),
        ("h100-mega-80gb-8", "gpu-h100:8"),
        ("NVIDIA H100 80GB HBM3:8", "gpu-h100:8"),
        ("NVIDIA A100-SXM4-40GB:8", "gpu-a100-40gb:8"),
        ("4xv5e", "tpu-v5e:2x2"),
        ("64 x V5P", "tpu-v5p:4x4x4"),
        ("8x7x", "tpu-7x:2x2x2"),
        ("7xh100", "gpu-h100:7"),
        ("H100 x 16", "gpu-h100:2x8"),
        ("512xv6e", "2 x tpu-v6e:16x16"),
    ],
)
def test_labels_and_counts_of_chips(typed, name):
    assert Machine.parse(typed) == Machine.parse(name)


def chips_named_in_the_error(name):
    """The presets that a refusal names, apart from its list of them all."""
    with pytest.raises(PlanError) as error:
        Machine.parse(name)
    advice = str(error.value).replace(repr(name), "").replace(", ".join(CHIPS), "")
    advice = re.sub("unknown chip '.*?'", "", advice)
    return {x for x in CHIPS if re.search(rf"\b{x[4:]}\b", advice)}, str(error.value)


@pytest.mark.parametrize("form", ["{}", "{}-8", "{}:2x4", "8x{}", "{} x 8"])
def test_a_chip_with_no_preset_is_not_taken_for_another(form):
    others = "gb200 GH200 b100 b300 h800 a800 h20 a10 a10g v100 l4 t4 mi300x h100-pcie h100-nvl"
    others += " v2 tpu-v3 v4i v6p v8 trainium tpu gpu gpu4 tpu-4 tpu-h100 4 a3-highgpu-8g"
    for chip in others.split():
        named, message = chips_named_in_the_error(form.format(chip))
        assert not named and ", ".join(CHIPS) in message, message


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        ("v5e", "tpu-v5e"),
        ("3xv5e", "tpu-v5e"),
        ("v6e:4x", "tpu-v6e"),
        ("0 x v4-8", "tpu-v4"),
        ("tpu-v5p-slice", "tpu-v5p"),
        ("trilium-8", "tpu-v6e"),
        ("B200", "gpu-b200"),
        ("b200-12", "gpu-b200"),
        ("h2000:8", "gpu-h200"),
    ],
)
def test_a_hint_keeps_to_the_chip_that_was_meant(name, chip):
    named, message = chips_named_in_the_error(name)
    assert named == {chip}
    for example in re.findall(r"'([^']*[:-][\dx]+)'", message.replace(repr(name), "")):
        assert Machine.parse(example).chip == chip
