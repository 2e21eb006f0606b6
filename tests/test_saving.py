import errno
import json
import os

import pytest
import torch
from helpers import is_same_state, make_images, make_small_learner
from safetensors.torch import save_file
from torch import nn

from steadylearn import Learner
from steadylearn.checkpoint import upgrade_settings
from steadylearn.errors import ConflictError, InputError
from steadylearn.methods import DVC, ER, ERACE


def make_trained_learner(*arguments, **settings):
    learner = make_small_learner(*arguments, **settings)
    learner.learn(make_images([0, 1, 2]), ["=1+1", 2**70, "名"])
    return learner


def test_settings_and_labels_round_trip(tmp_path):
    learner = make_trained_learner("er-ace", seed=4, options={"mask": "recent"})
    learner.save(tmp_path / "new" / "learner")
    loaded = Learner.load(tmp_path / "new" / "learner")
    assert (loaded.classes, loaded.recipe) == (["=1+1", 2**70, "名"], learner.recipe)


def test_load_names_the_missing_custom_class(tmp_path):
    make_trained_learner(ER(), model=nn.Conv2d(3, 4, 3)).save(tmp_path / "learner")
    with pytest.raises(InputError, match=r"Conv2d\. Pass it as model="):
        Learner.load(tmp_path / "learner")
    with pytest.raises(InputError, match=r"ER\. Pass it as method="):
        Learner.load(tmp_path / "learner", model=nn.Conv2d(3, 4, 3))
    with pytest.raises(InputError, match="does not fit"):
        Learner.load(tmp_path / "learner", model=nn.Conv2d(3, 5, 3), method=ER())


def test_failed_save_keeps_the_previous_file(tmp_path):
    resource = pytest.importorskip("resource")
    learner, other_learner = make_trained_learner(), make_trained_learner(seed=1)
    learner.save(tmp_path / "learner")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, hard_limit))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            other_learner.save(tmp_path / "learner")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "learner"))
    assert [path.name for path in tmp_path.iterdir()] == ["learner"]
    assert is_same_state(Learner.load(tmp_path / "learner").state_dict(), learner.state_dict())


def test_load_rejects_foreign_corrupt_and_newer_files(tmp_path):
    make_trained_learner().save(tmp_path / "truncated")
    (tmp_path / "truncated").write_bytes((tmp_path / "truncated").read_bytes()[:-10])
    torch.save({}, tmp_path / "pickle")
    save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    for name in ("truncated", "pickle", "foreign"):
        with pytest.raises(InputError, match="not a saved learner"):
            Learner.load(tmp_path / name)
    save_file({"weight": torch.zeros(1)}, tmp_path / "future", {"steadylearn": json.dumps({"format": 3})})
    with pytest.raises(InputError, match="Upgrade"):
        Learner.load(tmp_path / "future")


def test_state_dict_is_a_restorable_copy():
    learner = make_trained_learner()
    state = learner.state_dict()
    for _ in range(2):
        learner.learn(make_images(range(20)), range(20))
        learner.load_state_dict(state)
        assert is_same_state(learner.state_dict(), make_trained_learner().state_dict())
    with pytest.raises(InputError, match="does not fit"):
        learner.load_state_dict(make_trained_learner(model="slim-resnet18").state_dict())
    assert is_same_state(learner.state_dict(), state)


def test_load_rejects_method_with_different_options(tmp_path):
    make_trained_learner(ERACE(mask="recent")).save(tmp_path / "learner")
    with pytest.raises(InputError, match="recent"):
        Learner.load(tmp_path / "learner", method=ERACE())


def test_save_rejects_a_file_modified_since_load_or_save(tmp_path):
    path, link = tmp_path / "learner", tmp_path / "link"
    creator = make_trained_learner()
    creator.save(path)
    link.symlink_to(path)
    writer, reader = Learner.load(path), Learner.load(link)
    writer.learn(make_images([3]), ["new"])
    for _ in range(2):
        writer.save(path)
    for stale_learner in (creator, reader):
        with pytest.raises(ConflictError, match="overwrite=True"):
            stale_learner.save(path)
    assert Learner.load(path).classes == writer.classes

    reader.save(path, overwrite=True)
    reader.save(path)
    assert Learner.load(path).classes == creator.classes
    path.unlink()
    creator.save(path)
    assert sorted(tmp_path.iterdir()) == [path, link]


@pytest.mark.skipif(os.name == "nt", reason="requires POSIX permissions")
def test_new_file_is_private_and_existing_file_keeps_its_mode(tmp_path):
    learner, path = make_trained_learner(), tmp_path / "learner"
    learner.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    learner.save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_upgrade_settings_adds_only_missing_keys():
    upgraded = upgrade_settings({"method": "dvc+mtd", "options": {"mtd": {}}, "frozen": True, "tasks": 2})
    assert upgraded["options"] == {"unit_logits": False, "mtd": {}}
    assert (upgraded["frozen"], upgraded["tasks"], upgraded["crop_mode"]) == (True, 2, "center")
    assert upgrade_settings({"method": "dvc", "options": {"unit_logits": True}})["options"]["unit_logits"]
    assert upgrade_settings({"method": "custom", "options": {}})["options"] == {}
    assert upgrade_settings({"method": "custom", "options": {}}, DVC())["options"] == {"unit_logits": False}
