"""The command line, in process. Real plans are of tiny programs on small fixed meshes."""

import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import torusplan as tp
from torusplan import cli
from torusplan.commands import typed
from torusplan.commands.flags import parse
from torusplan.commands.model_job import load, plan_model
from torusplan.commands.model_lookup import find_model

PAGE = Path(__file__).parents[3] / "docs" / "command-line.md"
ON_FOUR = "--machine v5e-4 --mesh data=4"
MINE = """\
import sys
import jax
from torusplan import ops
print("noise")
def shapes(*sizes): return tuple(jax.ShapeDtypeStruct(size, "float32") for size in sizes)
def product(x, w): return x @ w
def good(batch_size=8): return product, shapes((batch_size, 4), (4, 4))
def nodes(): return ops.relu(ops.variable((8, 4), name="x"))
def raises(): return {}["absent"]
def exits(): sys.exit("no flags")
def misshapen(): return product, shapes((8, 3), (4, 4))
def library(): return jax.numpy.matmul, shapes((8, 3), (4, 4))
def nothing(): pass
def flat(): return product, *shapes((8, 4), (4, 4))
def too_few(): return product, shapes((8, 4))
def misspelt(): return *good(), {"donate_argnum": 0}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a line in a folder that holds mine.py, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)

    def run(line):
        try:
            code = cli.main(shlex.split(line))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    yield run
    sys.modules.pop("mine", None)


def test_the_manuals_commands_run_and_print_what_it_shows(run):
    text = PAGE.read_text(encoding="utf-8")
    Path("mine.py").write_text(re.search(r'title="mine.py"\n(.*?)```', text, re.S)[1])
    blocks = "".join(re.findall(r"```console\n(.*?)```", text, re.S))
    commands = blocks.split("$ torusplan ")[1:]
    assert commands
    for line, *shown in map(str.splitlines, commands):
        code, out, err = run(line)
        assert code == 0 and out, (line, err)
        assert set(shown) <= set(out.splitlines())


def test_a_config_is_planned_saved_shown_and_opened_by_the_printed_recipe(run):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 24}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4}
    Path("config.json").write_text(json.dumps({"model_type": "mistral", **sizes, **heads}))
    flags = "--length 8 --mode prefill -o p.json.gz --html r.html --json -"
    code, out, err = run(f"plan . --machine v5e-1 {flags}")
    assert code == 0, err
    assumed = " ".join(json.loads(out)["assumptions"])
    for text in (assumed, err, Path("r.html").read_text(encoding="utf-8")):
        assert "a batch of 1, of length 8" in text
        assert "sliding window of 4 tokens in 1 layer." in text
    assert run("show p.json.gz --json -")[:2] == (0, out)
    names = {}
    exec("\n".join(line[2:] for line in err.splitlines() if line.startswith("  ")), names)
    assert names["plan"].fingerprint == json.loads(out)["fingerprint"]


@pytest.mark.parametrize("name", ["llama3-70b", "Llama_3_70B", "llama-3.1-70b"])
def test_built_in_names_are_forgiving(name):
    _, (state, batch), options = cli.load_model(name, batch=3)
    assert state["params"]["layers"]["wq"].shape == (80, 8192, 8192)
    assert batch["tokens"].shape == (3, 4096)
    assert options == {"donate_argnums": 0, "recompute": True, "offload": True}


def test_flags_reach_the_model():
    flags = {"batch": 3, "length": 5, "dtype": "float16", "scan": False}
    _, (cache, _, tokens), _ = cli.load_model("tiny-gpt3", mode="decode", **flags)
    assert tokens.shape == (3, 1)
    assert cache["layers"][1]["keys"] == jax.ShapeDtypeStruct((3, 5, 8, 8), "float16")

    def traced(**flags):
        step, args, _ = cli.load_model("tiny-llama3", **flags)
        text = str(jax.make_jaxpr(step)(*args))
        return "torusplan_kernel" in text, "prevent_cse" in text

    assert traced() == (True, True)
    assert traced(attention="plain", checkpoint=False) == (False, False)


def test_flags_reach_the_search_and_stdout_holds_only_the_result(run):
    flags = "--batch 1,024 --memory 2 MB --cost-model Classic --no-overlap --pin 'w=[-, data]'"
    code, out, err = run(f"plan mine.py:good {ON_FOUR} {flags} --json -")
    assert code == 0 and "noise" in err
    report = json.loads(out)
    tensors = {x["path"]: x for x in report["tensors"]}
    assert tensors["x"]["shape"] == [1024, 4]
    assert tensors["w"]["spec"] == [[], ["data"]]
    assert report["memory_limit_bytes"] == 2 * 10**6
    assert "classic" in " ".join(report["assumptions"])


def test_short_spellings(run):
    words = "compare mlp --machine v5e-4,2xv5e-8 --machine a,b.toml --dtype BF16 --time-limit 2m"
    Path("a,b.toml").touch()
    options = parse(words.split())
    assert options.machine == ["v5e-4", "2xv5e-8", "a,b.toml"]
    assert (options.dtype, options.time_limit, typed.seconds("90s")) == ("bfloat16", 120, 90)
    assert typed.seconds("500ms") == 0.5
    assert "data=4, model=2" in run("plan mine:nodes --machine v5e-8 --mesh data=-1,model=2")[1]


def test_decoding_says_which_tokens_are_cached():
    model = find_model("tiny-gpt3", {"mode": "decode", "length": 5, "dtype": "f32"}, 1)
    batch = model.settings["batch"]
    assert f"({batch} new, with {5 * batch} tokens cached)" in model.notes[1]


def test_a_decoding_steps_rate_counts_its_new_tokens():
    options = parse(
        shlex.split("plan tiny-gpt3 --mode decode --batch 4 --length 8 --machine v5e-1")
    )
    _, plan = plan_model(load(options, 1), tp.Machine.parse("v5e-1"), options, {})
    assert plan.report().summary.tokens.count == 4


def test_a_page_is_not_called_a_damaged_plan(run):
    Path("r.html").write_text("<!doctype html>")
    for line in ("show r.html", "diff r.html r.html"):
        code, _, err = run(line)
        assert code == 2 and "is a web page" in err and "damaged" not in err


def test_the_advice_on_memory_names_only_flags_that_were_given(run):
    advice = run("plan tiny-mlp --machine v5e-1 --memory 1KiB")[2].splitlines()[-1]
    assert advice == "Try a larger --machine, or a smaller --batch, or leave out --memory."


def test_nodes_are_a_model(run):
    code, out, _ = run(f"plan mine:nodes {ON_FOUR}")
    assert code == 0 and "float32[8,4]" in out


def test_what_does_not_fit_is_exit_3_or_a_row(run):
    Path("small.toml").write_text('shape = [1]\nmemory_bytes = "100 B"')
    code, out, err = run("plan mine:good --machine small.toml -o p.json")
    assert (code, out) == (3, "") and "least memory" in err and not Path("p.json").exists()
    code, out, _ = run("compare mine:good --machine small.toml --machine v5e-1 --json c.json")
    rows = json.loads(Path("c.json").read_text())["machines"]
    assert code == 0 and re.search(r"small +1 +NO", out)
    assert [row["fits"] for row in rows] == [False, True]
    assert rows[0]["peak_bytes"] > 100
    assert run("compare mine:good --machine small.toml")[0] == 3


def test_one_slice_is_compared_with_several(run):
    code, out, _ = run("compare mine:good --machine 'v5e-4, 4 x v5e-1,2xv5e-1' --json -")
    rows = [(x["machine"], x["devices"]) for x in json.loads(out)["machines"]]
    assert code == 0
    assert rows == [("tpu-v5e:2x2", 4), ("4 x tpu-v5e:1x1", 4), ("2 x tpu-v5e:1x1", 2)]


def test_a_pipeline_gets_a_column_only_if_some_plan_has_one(run, monkeypatch):
    line = "compare mine:good --machine 2xv5e-1 --json c.json"
    assert "pipeline" not in run(line)[1]
    pipeline = tp.Pipeline(stages=2, axis="slice", microbatches=8, repeats=3, schedule="circular")
    monkeypatch.setattr(tp.Plan, "pipeline", pipeline)
    assert "circular, 2 stages, 8 microbatches, 3 repeats" in run(line)[1]
    assert json.loads(Path("c.json").read_text())["machines"][0]["pipeline"] == pipeline._asdict()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plna", "Did you mean 'plan'"),
        ("plan mlp --machin v5e-4", "Did you mean '--machine'"),
        ("plan mlp -machine v5e-4", "Did you mean '--machine'"),
        ("plan mlp --machine v5q-8", "Did you mean 'tpu-v5p'"),
        ("plan mlp --machine v5e-4 --pin batch=data", "add --mesh"),
        ("plan mlp --machine v5e-4 --mesh 3x2", "has 6 devices"),
        ("plan mlp --machine ring:32 --mesh 2x2x2x2x2", "the limit is 4"),
        ("machines ring:100000000", "the limit is 1,048,576"),
        ("cost --nodes 64 --beta 90", '"90 GB/s"'),
        ("cost --nodes 99999999999999999999", "over the limit"),
        ("cost --machine v5e-4 --alpha 2us", "its own alpha"),
        ("show absent.json", "absent.json"),
        ("show absent.html", "No such file"),
        ("explain p.json", "plan.explain("),
        ("machines v5x", "Did you mean 'tpu-v5"),
        ("plan mlp --machine v5e-4,v5e-8", "use `torusplan compare`"),
        ("compare mlp --machine v5e-4,tpu-v5e:2,2", "'tpu-v5e:2,2'"),
        ("plan mlp --machine v5e-4 --mesh a=-1,b=3", "does not divide the 4"),
        ("plan mlp --machine v5e-4 --mesh a=-1,b=-1", "only one size"),
        *(
            (f"plan {words} {ON_FOUR}", message)
            for words, message in [
                ("lama3-70b", "Did you mean 'llama3-70b'"),
                ("llama-70b", "Did you mean 'llama3-70b'"),
                ("llama2-7b", "'llama2-7b'. For a model that is not built in"),
                ("mistral-7b", "'mistral-7b'. For a model that is not built in"),
                ("meta-llama/Llama-2-7b", "nothing is downloaded"),
                (".", "has no config.json"),
                ("mlp --machine v5e-8", "use `torusplan compare`"),
                ("mlp --length 8", "--length does not apply to mlp"),
                ("resnet50 --mode decode", "--mode does not apply"),
                ("llama3-8b --mode decode --no-checkpoint", "--no-checkpoint does not apply"),
                ("llama3-8b --mode trian", "Did you mean 'train'"),
                ("llama3-8b --batch 4M", "counts sequences, not tokens"),
                ("llama3-405b --batch 64 --length 4M --attention plain", "smaller batch or length"),
                ("mlp --memory 1e400GB", "over the limit"),
                ("mlp --memory 80", '"80 GiB"'),
                ("mlp --pin batch=dta", "Did you mean 'data'"),
                ("mlp --pin batch", "cannot read 'batch'"),
                ("mine.py", "mine.py:make_step"),
                ("mien:good", "Did you mean 'mine'"),
                ("mine:godo", "Did you mean 'good'"),
                ("mine:good --length 8", "has no parameter 'length'"),
                ("mine:product", "not the step itself"),
                ("mine:nothing", "returned None, but it must return (step, args)"),
                ("mine:flat", "args must be a tuple"),
                ("mine:too_few", "1 argument(s) for product(x, w)"),
                ("mine:misspelt", "Did you mean 'donate_argnums'"),
                # This model would exit with 4, were it loaded before the paths are checked.
                ("mine:raises -o report.html", "use --html report.html"),
                ("mine:raises --html no/r.html", "there is no folder no"),
                ("mine:raises --json .", "it is a folder"),
                ("mine:raises -o p.json --json ./p.json", "which is --output's"),
            ]
        ),
    ],
)
def test_mistakes_are_exit_2_with_a_way_out(run, line, message):
    code, out, err = run(line)
    assert (code, out) == (2, "") and message in err and "Traceback" not in err


def test_an_input_is_never_overwritten(run):
    Path("config.json").write_text("{}")
    assert "which is an input" in run(f"plan . {ON_FOUR} --json config.json")[2]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mine:raises", "mine.py:9: KeyError: 'absent'"),
        ("mine:exits", "mine.py:10: SystemExit: no flags"),
        ("mine.py:misshapen", "mine.py:6: TypeError: dot_general"),
        ("mine:library", "your model: TypeError: dot_general"),
        ("unparsed:f", "unparsed.py:2: SyntaxError"),
        ("lacking:f", "lacking.py:1: ModuleNotFoundError: No module named 'absent'"),
    ],
)
def test_the_users_exception_is_exit_4_with_its_line(run, model, message):
    Path("unparsed.py").write_text("\ndef f(:")
    Path("lacking.py").write_text("import absent")
    code, out, err = run(f"plan {model} {ON_FOUR}")
    assert (code, out) == (4, "") and f"torusplan: {message}" in err and "Traceback" not in err
    assert "Traceback" in run(f"plan {model} {ON_FOUR} --debug")[2]


@pytest.mark.parametrize(
    ("error", "code"), [(KeyboardInterrupt, 130), (BrokenPipeError, 141), (ZeroDivisionError, 1)]
)
def test_other_endings_are_not_blamed_on_the_user(run, monkeypatch, error, code):
    def fail(_):
        raise error

    monkeypatch.setattr("torusplan.commands.machines_command.run", fail)
    assert run("machines")[0] == code


@pytest.mark.parametrize(
    ("layout", "dims"),
    [
        ("a*b,-,?", (("a", "b"), (), None)),
        ("[None, a]", ((), ("a",))),
        ("P(('a', 'b'), None, 'c')", (("a", "b"), (), ("c",))),
        ("replicated", ()),
    ],
)
def test_pins_as_reports_and_jax_write_them(layout, dims):
    assert typed.pin(f"state/* = {layout}") == ("state/*", dims)


def test_machines_and_costs(run):
    assert all(chip in run("machines")[1] for chip in ("tpu-v5p", "gpu-h200"))
    assert "a switch of 2; 6.25 GB/s" in run("machines 2xv5p-128")[1]
    report = tp.TorusCostModel((4, 4, 4), 2e-6, 50e9).generate_report(10**6)
    assert run("cost --nodes 64 --alpha 2 us --beta '400 Gbps' --payload 1MB")[1].count(report) == 1
    for flags in ("--dims 4x4x4", "--machine v5p-128"):
        out = run(f"cost {flags}")[1]
        assert (
            f"--cost-model classic:\n{tp.TorusCostModel((4, 4, 4)).generate_report(2**30)}" in out
        )
        assert "multiport model" in out and "by default" in out
    mesh = tp.DeviceMesh((4, 4, 4), machine="v5p-128")
    milliseconds = mesh.collective_seconds("all_reduce", 2**30, (0, 1, 2)) * 1e3
    assert re.search(f"all_reduce +{milliseconds:.2f} ms", run("cost --machine v5p-128")[1])
    assert "classic model is left out" in run("cost --machine h100-16")[1]


def test_an_ascii_stdout_gets_us(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["cost", "--dims", "4\u00d74\u00d74"]) == 0
    assert b"1.000 us" in sys.stdout.buffer.getvalue()


def test_no_help_imports_jax():
    code = (
        "import contextlib, sys\n"
        "from torusplan.cli import main\n"
        "for word in 'plan compare show diff cost machines calibrate solve demo'.split():\n"
        "    with contextlib.suppress(SystemExit): main([word, '--help'])\n"
        "sys.exit('jax' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and done.stdout.count("usage: ") == 9, done.stderr


def test_a_closed_pipe_ends_the_module_quietly():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "torusplan", "machines"], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 141)
