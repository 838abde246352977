import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import fewstep
from fewstep.cli import main
from fewstep.cli.loading import read_prompts
from fewstep.cli.outputs import output_for
from fewstep.processes import Processes
from tests import pipelines


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for build in (pipelines.ddpm, pipelines.stable_diffusion, pipelines.dit):
        build().save_pretrained(folder / build.__name__)
    index = folder / "dit/model_index.json"  # diffusers does not save the labels itself
    index.write_text(json.dumps(json.loads(index.read_text()) | {"id2label": {"1": "goldfish"}}))
    return folder


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, fails_with=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == (fails_with is None), result.output
    assert (fails_with or "") in result.output
    return result.output


def pixels(folder):
    return np.stack([np.asarray(Image.open(file), int) for file in sorted(folder.glob("*.png"))])


def test_help_and_the_library_load_little():
    script = """
import sys, fewstep.cli
fewstep.cli.main(["sample", "--help"], standalone_mode=False)
assert not {"torch", "scipy", "numpy"} & set(sys.modules)
import numpy
fewstep.sample(fewstep.Model(lambda x, t: x, fewstep.LinearVP()), numpy.ones((1, 2)), 3)
assert not {"diffusers", "jax", "torch", "matplotlib", "PIL"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_real_model(tmp_path):
    for nfe in (6, 14):
        run("sample", "google/ddpm-cifar10-32", "--nfe", nfe, "--count", 2, "--out", f"{nfe}.png")
    rough, fine = (np.asarray(Image.open(tmp_path / f"{nfe}.png")) / 127.5 - 1 for nfe in (6, 14))
    assert fine.shape == (32, 64, 3) and fine.std() > 0.2
    assert np.abs(np.diff(fine, axis=0)).mean() < 0.4 * fine.std()  # a picture, not noise
    assert np.sqrt(np.mean((rough - fine) ** 2)) < 0.12


def test_outputs_agree_whatever_their_kind_and_batch(models, tmp_path):
    common = "sample", models / "ddpm", "--nfe", 4, "--solver", "ddpm", "--count", 6
    run(*common, "--out", "a/b", "--batch-size", 4)
    run(*common, "--out", "all.npz", "--batch-size", 1)
    run(*common, "--out", "grid.png")
    images = pixels(tmp_path / "a/b")
    assert images.shape == (6, 8, 8, 3) and np.load("all.npz")["arr_0"].dtype == np.uint8
    assert np.abs(np.load("all.npz")["arr_0"] - images).max() <= 1
    assert np.abs(np.asarray(Image.open("grid.png"))[8:, 8:16] - images[4]).max() <= 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "all.npz", "grid.png"]


@pytest.mark.parametrize("out", ["folder", "grid.png", "all.npz"])
def test_another_runs_output_is_kept_unless_asked(models, tmp_path, out):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    common = "sample", models / "ddpm", "--nfe", 2, "--count", 3, "--out", out
    run(*common)
    before = contents()
    run(*common)
    run(*common, "--seed", 7, fails_with="--overwrite")
    run(*common, "--seed", 7, "--overwrite", "--prompt", "a cat", fails_with="takes no prompt")
    assert contents() == before
    run(*common, "--seed", 7, "--overwrite")
    assert contents() != before and contents().keys() == before.keys()


@pytest.mark.parametrize("out", ["folder", "all.npz"])
def test_other_weights_are_another_run(out):
    pipe, command = pipelines.ddpm(), ("sample", "model", "--nfe", 2, "--count", 2, "--out", out)
    pipe.save_pretrained("model")
    run(*command)
    pipe.unet.conv_out.bias.data += 0.1
    pipe.save_pretrained("model")
    run(*command, fails_with="--overwrite")


def test_prompts_keep_their_order_at_any_seed(models, tmp_path):
    common = "sample", models / "stable_diffusion", "--nfe", 2, "--seed", 1
    run(*common, "--prompt", "a", "--prompt", "b", "--out", "both")
    run(*common, "--prompt", "a", "--out", "first")
    assert (pixels(tmp_path / "both")[0] == pixels(tmp_path / "first")[0]).all()


def test_resumes_after_a_kill(models, tmp_path):
    arguments = [
        "sample",
        str(models / "ddpm"),
        "--nfe",
        "3",
        "--count",
        "150",
        "--batch-size",
        "2",
    ]
    process = subprocess.Popen([sys.executable, "-m", "fewstep", *arguments, "--out", "killed"])
    while not (tmp_path / "killed/000005.png").exists() and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    done = {file: file.stat().st_mtime_ns for file in (tmp_path / "killed").glob("*.png")}
    run(*arguments, "--out", "killed")
    run(*arguments, "--out", "whole")
    assert done == {file: file.stat().st_mtime_ns for file in done}
    assert len(list((tmp_path / "killed").iterdir())) == 151
    assert np.abs(pixels(tmp_path / "killed") - pixels(tmp_path / "whole")).max() <= 1


def in_two_processes(*arguments):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [sys.executable, *launch, "--nproc-per-node=2", *map(str, arguments)]
    subprocess.run(command, check=True, timeout=240)


def test_the_process_group_is_gone_before_python_exits(tmp_path):
    (tmp_path / "script.py").write_text(
        "import weakref, torch\n"
        "from fewstep.cli.loading import launched_processes\n"
        "with launched_processes() as processes:\n"
        "    group = weakref.ref(torch.distributed.group.WORLD)\n"
        "    from diffusers import StableDiffusionPipeline\n"
        "    processes.wait()\n"
        "assert group() is None\n"
    )
    in_two_processes("script.py")


def test_two_processes_match_one(models, tmp_path):
    def both(*arguments, out):
        in_two_processes("-m", "fewstep", *arguments, "--out", f"two{out}")
        run(*arguments, "--out", f"one{out}")

    both(
        "calibrate",
        models / "ddpm",
        "--nfe",
        4,
        "--samples",
        24,
        "--batch-size",
        8,
        out=".safetensors",
    )
    one, two = (fewstep.load(f"{name}.safetensors") for name in ("one", "two"))
    assert one.scores[4].fitted and one.evaluations == two.evaluations
    assert one.plans[4].levels == two.plans[4].levels
    assert two.scores[4] == pytest.approx(one.scores[4], rel=1e-3)
    options = "--nfe", 4, "--solver", "two.safetensors", "--count", 7, "--batch-size", 2
    both("sample", models / "ddpm", *options, out="")
    assert np.abs(pixels(tmp_path / "one") - pixels(tmp_path / "two")).max() <= 1


def test_calibrate_compare_and_sample_with_prompts(models, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\na dog\n")
    model = (
        models / "stable_diffusion",
        "--prompt-file",
        "prompts.txt",
        "--guidance",
        3,
        "--size",
        "16x24",
    )
    report = run("calibrate", *model, "--nfe", "3", "--samples", 8, "--out", "c.safetensors")
    hint = report.split("Use it with")[1].splitlines()[0].split()
    assert fewstep.load("c.safetensors").shape == (4, 12, 8)
    solvers = "--solver", "c.safetensors", "--solver", "stock", "--solver", "ddpm@trailing"
    sizes = "--nfe", "3, 4", "--samples", 4, "--reference-nfe", 10, "--tolerance", 1000
    assert "fewstep.load('c.safetensors')" in run(
        "compare", *model, *solvers, *sizes, "--cache", "cache"
    )
    assert len(json.loads((tmp_path / "comparison.json").read_text())["results"]) == 5
    run("sample", *model[:3], *hint, "--out", "images")
    assert pixels(tmp_path / "images").shape == (2, 24, 16, 3)
    assert not list(tmp_path.glob("*.partial"))


def test_class_labels_by_name_or_number(models, tmp_path):
    for label in ("goldfish", "1"):
        run("sample", models / "dit", "--prompt", label, "--nfe", 2, "--out", label)
    assert (pixels(tmp_path / "goldfish") == pixels(tmp_path / "1")).all()


def test_video_and_audio_in_a_folder(tmp_path):
    output = output_for(tmp_path / "out", 2)
    output.claim({}, overwrite=False)
    output.open()
    video, audio = np.linspace(0, 1, 3 * 4 * 5 * 3).reshape(3, 4, 5, 3), np.ones((2, 100))
    output.write(0, video)
    assert output.missing() == [1]
    output.write(1, audio)
    with Image.open("out/000000.png") as frames:
        frames.seek(2)
        np.testing.assert_allclose(np.asarray(frames) / 255, video[2], atol=1 / 255)
    np.testing.assert_array_equal(np.load("out/000001.npy"), audio)


def test_prompt_files_as_people_save_them(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("\ufeffa café \r\n\r\n  a dog\r".encode())
    assert read_prompts(path) == ["a café", "a dog"]
    for content in ("café".encode("cp1252"), "a".encode("utf-16"), "a".encode("utf-16-le"), b"\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"UTF-8|no prompts"):
            read_prompts(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sample ./absent --out a.png", "Cannot load './absent'"),
        ("sample ./absent --out a.png --solver unipc2", "Did you mean 'unipc-2'"),
        ("sample ./absent --out a.png --nfe 0", "--nfe must be between"),
        ("sample ./absent --out a.png --count 999", "give --out a folder"),
        ("sample ./absent --out a.png --device tpu", "Cannot use device"),
        ("sample ./absent --out a.png --size big", "not a size"),
        ("sample ./absent --out a.jpg", "Cannot write .jpg"),
        ("sample ./absent --out nowhere/a.png", "Cannot write"),
        ("sample ./absent --out mine.txt/images", "Cannot write"),
        ("sample ./absent --out . --overwrite", "did not write"),
        ("sample ./absent --out a.png --solver c.safetensors", "no calibration file"),
        ("sample ./absent --out a.png --solver mine.txt", "not a fewstep calibration"),
        ("calibrate ./absent --out nowhere/c.safetensors", "Cannot write"),
        ("calibrate ./absent --out c.safetensors --nfe 5,x", "not a valid integer"),
        ("compare ./absent --out nowhere/c.html", "Cannot write"),
        ("compare ./absent --solver auto@karas", "Did you mean 'karras'"),
    ],
)
def test_bad_commands_are_refused_before_any_work(arguments, message, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    run(*arguments.split(), fails_with=message)
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]


def test_code_in_a_model_folder_is_not_run(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model_index.json").write_text('{"_class_name": ["custom", "Pipe"]}')
    (tmp_path / "model/custom.py").write_text("open('ran', 'w').close()")
    run("sample", "model", "--out", "a.png", fails_with="Cannot load")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("from_first_release", [False, True])
def test_overwriting_a_folder_spares_other_numbered_files(models, tmp_path, from_first_release):
    def names():
        return {file.name for file in (tmp_path / "out").glob("[0-9]*")}

    common = "sample", models / "ddpm", "--nfe", 2, "--out", "out"
    run(*common, "--count", 5)
    (tmp_path / "out/000003.png").unlink()
    if from_first_release:
        manifest = tmp_path / "out/fewstep-run.json"
        kept = json.loads(manifest.read_text())
        del kept["count"], kept["parts"]
        manifest.write_text(json.dumps(kept))
    mine = {"020009.png", "261003.png", "20261003.png", "1759500000.npy", "0000001.png"}
    for name in mine:
        (tmp_path / "out" / name).write_text("mine")
    run(*common, "--count", 2)
    assert names() == mine | {"000000.png", "000001.png", "000002.png", "000004.png"}
    run(*common, "--count", 1, "--seed", 5, "--overwrite")
    assert names() == mine | {"000000.png"}
    run(*common, "--count", 30_000, "--overwrite", fails_with="did not write out/020009.png")


def test_another_size_of_the_same_weights_is_another_run(tmp_path):
    pipe, command = pipelines.ddpm(), ("sample", "model", "--nfe", 2, "--count", 2, "--out", "out")
    pipe.save_pretrained("model")
    run(*command)
    pipe.unet.register_to_config(sample_size=16)
    pipe.save_pretrained("model")
    run(*command, fails_with="differs in its parts")
    (tmp_path / "out/fewstep-run.json").write_text("")
    run(*command, fails_with="fewstep-run.json is damaged")


def test_prompts_from_a_pipe(models, tmp_path):
    reader, writer = os.pipe()
    os.write(writer, b"a cat\na dog\n")
    os.close(writer)
    options = "--nfe", 2, "--prompt-file", f"/dev/fd/{reader}", "--out", "out"
    run("sample", models / "stable_diffusion", *options)
    os.close(reader)
    assert len(pixels(tmp_path / "out")) == 2


def test_failures_that_come_from_other_libraries(models, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model_index.json").write_text('{"_class_name": "FuturePipeline"}')
    run("sample", "model", "--out", "a.png", fails_with="FuturePipeline")
    common = "sample", models / "stable_diffusion", "--out", "a.png", "--prompt"
    run(*common, "caf\udce9", fails_with="not UTF-8")
    run(*common, "a cat", "--size", 2**27, fails_with="Out of memory")


def test_compare_names_both_files_that_it_would_replace(tmp_path):
    for name in ("c.html", "c.json"):
        (tmp_path / name).write_text("mine")
    run("compare", "./absent", "--out", "c.html", fails_with="replace c.html and c.json")


@pytest.mark.parametrize("name", ["all.npz", "grid.png"])
def test_a_file_that_does_not_describe_the_models_parts_is_still_its_runs(tmp_path, name):
    first, again = (output_for(tmp_path / name, 1) for _ in range(2))
    first.claim({"seed": 0}, overwrite=False)
    first.open()
    first.write(0, np.zeros((2, 2, 3)))
    first.close(Processes())
    again.claim({"seed": 0, "parts": "abc"}, overwrite=False)
    with pytest.raises(ValueError, match="not written by this run"):
        again.claim({"seed": 1, "parts": "abc"}, overwrite=False)
