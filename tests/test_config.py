"""Loading and resolving run configurations."""

import pytest
from run_helpers import make_dataset_without_images

from steadylearn import Learner
from steadylearn.errors import InputError
from steadylearn.experiment.config import load_config, resolve_run_config, upgrade_run_settings
from steadylearn.experiment.experiment import Experiment
from steadylearn.settings import parse_assignments


def test_soutif2023_schedule_matches_the_paper():
    experiment = Experiment(load_config("soutif2023"), make_dataset_without_images(test_per_class=100))
    events = experiment.events
    assert [len(event.image_indices) for event in events if event.should_train] == [32] * 20 * 74
    assert [len(event.image_indices) for event in events if not event.should_train] == [7] * 20
    assert [event.step for event in events if event.should_validate] == list(range(1, 1481))
    assert experiment.learner.recipe.ema_warmup == 223


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    (tmp_path / "CIFAR-10").mkdir()
    config_file = tmp_path / "custom.toml"
    text = 'preset = "Soutif2023"\r\ndata = "CIFAR-10"\r\nmethod = "ER-ACE"\r\nseed = 3\r\npasses = 1\r\n'
    config_file.write_bytes((text + "[options]\r\nloss_scale = 2\r\n").encode("utf-8-sig"))
    config = load_config(config_file, seed=4)
    assert (config.data, config.tasks, config.memory) == (str(tmp_path / "CIFAR-10"), 5, 1000)
    assert (config.passes, config.seed) == (1, 4)
    assert config.options == {"mask": "recent", "loss_scale": 2, "store_first": True}
    assert load_config(config_file, method="rar").options == {"padding": 4}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("taks = 3", "Did you mean 'tasks'"),
        ("tasks = 0", "tasks = 0"),
        ("tasks = ", "Cannot read the config"),
        ('preset = "soutif"', "Did you mean 'soutif2023'"),
        ('data = "missing"', "'missing'"),
        ("options = 3", "options = 3"),
    ],
)
def test_invalid_file_is_rejected(text, expected_message, tmp_path):
    (tmp_path / "invalid.toml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        load_config(tmp_path / "invalid.toml")


def test_file_without_a_method_applies_to_the_method_flag(tmp_path):
    config_file = tmp_path / "custom.toml"
    config_file.write_text('preset = "soutif2023"\nema_warmup = 9\noptions = { loss_scale = 2 }')
    config = load_config(config_file, method="er-ace")
    assert (config.ema_warmup, config.options["loss_scale"]) == (9, 2)


@pytest.mark.parametrize(
    ("directory_name", "expected_memory"),
    [("cifar10/plain_text", 1000), ("cifar10-hf", 1000), ("cifar10/CIFAR_100", 2000)],
)
def test_directory_name_selects_the_dataset_table(directory_name, expected_memory, tmp_path):
    (tmp_path / directory_name).mkdir(parents=True)
    assert load_config("soutif2023", data=str(tmp_path / directory_name)).memory == expected_memory


def test_dataset_table_overrides_the_method_table():
    learning_rates = [
        load_config("soutif2023", data=data, method="mir+mtd").learning_rate
        for data in ("cifar10", "cifar100")
    ]
    assert learning_rates == [0.05, 0.1]
    assert load_config("soutif2023", data="mini-imagenet", method="rar").options == {"padding": 10}


@pytest.mark.parametrize(("baseline", "method"), [("IID", "er"), ("iid-aug", "rar")])
def test_iid_baselines_are_er_and_rar_on_one_task(baseline, method):
    config = load_config("soutif2023", method=baseline, tasks=20)
    expected = load_config("soutif2023", method=method, tasks=1, averages="ema:0.9,ema:0.99", ema_warmup=0)
    assert config.model_copy(update={"method": config.learner_method}) == expected


def test_baseline_settings_override_other_presets():
    assert load_config("michel2024", method="iid").options == {"augment": "none"}
    assert load_config("soutif2023", method="offline").ema_warmup == 0
    with pytest.raises(InputError, match="single epoch"):
        load_config(method="offline", holdout=1)


def test_assignments_are_parsed_as_nested_toml_values():
    assignments = [
        "preset=soutif2023",
        "method=rar+mtd",
        "passes = 1",
        "optimizer=adamw",
        "options.mtd.weight=2",
        "options.mtd.decay=0.5",
        "mean=[0, 0.5, 1]",
    ]
    config = load_config(**parse_assignments(assignments))
    assert (config.passes, config.optimizer, config.mean, config.tasks) == (1, "adamw", (0, 0.5, 1), 20)
    assert config.options == {"padding": 4, "mtd": {"weight": 2, "decay": 0.5}}
    with pytest.raises(InputError, match="KEY=VALUE"):
        parse_assignments(["passes"])


def test_resolve_run_config_matches_the_learner_without_constructing_one(monkeypatch):
    expected_recipe = Learner("rar", model="small-cnn", memory=500, track_examples=False).recipe
    monkeypatch.delattr(Learner, "__init__")
    config = resolve_run_config(load_config(method="iid-aug", ema_warmup="first-task", device="cuda:99"))
    actual = config.model_dump(include=set(dict(expected_recipe)))
    assert actual == expected_recipe.model_dump() | {"method": "iid-aug", "ema_warmup": "first-task"}


def test_stored_config_takes_no_settings_from_its_preset(tmp_path):
    config_file = tmp_path / "config.toml"
    config_file.write_text('preset = "soutif2023"')
    assert load_config(config_file).new_rows == "zero"
    config_file.write_text('preset = "michel2024"\nmethod = "ocm"\ndata = "tiny-imagenet"')
    assert load_config(config_file).image_size == (64, 64)

    (tmp_path / "summary.json").touch()
    assert load_config(config_file).image_size is None
    config_file.write_text('preset = "soutif2023"')
    assert load_config(config_file).new_rows == "lifetime"
    config_file.write_text('preset = "michel2024"\nmethod = "dvc"')
    assert load_config(config_file).options["unit_logits"] is False
    assert load_config(config_file, method="ocm", data="tiny-imagenet").image_size == (64, 64)


def test_upgrade_adds_absent_method_and_add_on_options():
    options = {"padding": 3, "mtd": {"weight": 2.0}}
    expected = resolve_run_config(load_config(method="iid-aug+mtd", options=options)).options
    assert expected != options
    assert upgrade_run_settings({"method": "iid-aug+mtd", "options": options})["options"] == expected


def test_loading_a_stored_config_does_not_execute_its_method_file(tmp_path):
    (tmp_path / "custom.py").write_text("raise RuntimeError")
    (tmp_path / "config.toml").write_text('method = "custom.py:Custom"')
    (tmp_path / "summary.json").touch()
    assert load_config(tmp_path / "config.toml").method_file == str(tmp_path / "custom.py")
