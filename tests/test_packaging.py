import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
PACKAGES = ["fox_agent", "kernels/fox_kernels", "callbacks/fox_callbacks", "envs/fox_envs"]


def test_the_wheel_holds_every_source_file_and_no_other_package(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = {
        file.relative_to((ROOT / package).parent).as_posix()
        for package in PACKAGES
        for file in (ROOT / package).rglob("*.*")
        if "__pycache__" not in file.parts
    }
    assert held == sources
    assert {f"{Path(package).name}/py.typed" for package in PACKAGES} <= held
    assert "fox_kernels/cuda/csrc/sort.cu" in held
