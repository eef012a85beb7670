"""What leaves the laptop, and what a cluster refuses. tests/infra runs real jobs."""

import shutil
import zipfile
from pathlib import Path

from ray._private.runtime_env.packaging import create_package

from infra.services import free_port
from ray_jobs.commands.submission import check_job, stage
from ray_jobs.experiment import imported_files
from ray_jobs.terminal import printable
from tests import making
from tests.ray_jobs.training.test_parts import GAIN

ROOT = Path(__file__).parents[3]


def test_ray_job_submit_uploads_only_code_and_configuration(tmp_path):
    kept = ["configs/sweeps/mine.yaml", "mine.yaml", "ray_jobs/train.py", "satdet/model.py"]
    for name in (*kept, ".env", "configs/.env", "data/a.tif", "satdet-stack/env.sh", "weights.bin"):
        making.write(tmp_path / "checkout" / name, "x")
    with open(tmp_path / "checkout/weights.bin", "wb") as large:
        large.truncate(101 * 2**20)
    shutil.copy(ROOT / ".rayignore", tmp_path / "checkout")
    create_package(str(tmp_path / "checkout"), tmp_path / "package.zip", include_gitignore=True)
    assert sorted(name for name in zipfile.ZipFile(tmp_path / "package.zip").namelist() if name[-1] != "/") == kept


def test_submit_stages_code_and_the_files_that_a_sweep_names(tmp_path, monkeypatch):
    making.write(tmp_path / "models/a.yaml", "family: yolov5"), making.write(tmp_path / ".env", "KEY=1")
    making.write(tmp_path / "sweeps/s.yaml", "grid: {model: [../models/a.yaml, dcff]}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SATDET_HOME", "s3://bucket/home")
    job = check_job(
        "sweep", ["sweeps/s.yaml", "--data", "s3://b/d"], {"sweep": "sweeps/s.yaml", "data": "s3://b/d", "home": None}
    )
    assert job.arguments[-2:] == ["--home", "s3://bucket/home"]
    stage(job, tmp_path / "job")
    assert {path.suffix for path in (tmp_path / "job").rglob("*") if path.is_file()} == {".py", ".yaml"}
    assert (tmp_path / "job" / job.arguments[1]).parent.joinpath("../models/a.yaml").is_file()


def test_an_address_that_does_not_answer_is_a_mistake(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)
    done = making.satdet("submit", "--address", f"http://127.0.0.1:{free_port()}", "models", expect=2)
    assert "Cannot submit to http://127.0.0.1" in done.stderr


def test_a_password_in_a_url_is_never_printed():
    assert printable("no postgresql://me:p@ss@host/db here") == "no postgresql://***@host/db here"


def test_submit_sends_the_users_python_files_and_those_that_they_import(tmp_path, monkeypatch):
    making.write(tmp_path / "sent_helper.py", "FACTOR = 2\nclass Base: pass")
    making.write(tmp_path / "sent.py", "import sent_helper\n" + GAIN.replace('"gain"', '"sent"'))
    monkeypatch.chdir(tmp_path)
    settings = ["imports=[sent.py]", "model.attention=sent"]
    parameters = {"model": "yolov5s", "data": "s3://b/d", "settings": settings}
    job = check_job("train", ["yolov5s", *settings], parameters)
    stage(job, tmp_path / "job")
    [sent] = imported_files(job.arguments)
    assert sorted(path.name for path in (tmp_path / "job" / sent).parent.iterdir()) == ["sent.py", "sent_helper.py"]
