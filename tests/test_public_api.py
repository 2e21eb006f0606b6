"""Names that released documentation has shown. Removing one is a breaking change."""

import dataclasses
import inspect
from operator import attrgetter
from pkgutil import resolve_name

import pytest
import torch
import typer.main

from steadylearn import Learner, WeightAverage
from steadylearn.cli import app
from steadylearn.experiment.config import load_config
from steadylearn.experiment.run import run
from steadylearn.methods import ER

# Module path -> names. A value of the form "name(a, b)" also lists documented keyword parameters.
MODULE_MEMBERS = {
    "": [
        "Learner(method, model, classes, device, capture)",
        "Learner.learn(images, labels, wait, progress)",
        "Learner.remember(images, labels)",
        "Learner.end_task",
        "Learner.predict(images, using)",
        "Learner.predict_proba(images, using)",
        "Learner.logits(images, using)",
        "Learner.features(images, using)",
        "Learner.preprocess(images)",
        "Learner.save(path)",
        "Learner.load(path, model, method)",
        "Learner.export(path, using)",
        "Learner.state_dict(device)",
        "Learner.load_state_dict(state)",
        "WeightAverage(warmup, new_rows)",
        "WeightAverage.update",
        "WeightAverage.state_dict",
        "WeightAverage.load_state_dict",
        "metrics",
    ],
    "averaging": ["step_shares", "task_shares"],
    "contracts": ["check_method"],
    "errors": ["InputError", "DiscardedStepWarning"],
    "metrics": [
        "average_accuracy",
        "learning_accuracy",
        "forgetting",
        "relative_forgetting",
        "backward_transfer",
        "recency_bias",
    ],
    "tensors": ["grow_buffers"],
    "methods": [
        "Augmenting.Options",
        "Augmenting.view",
        "Augmenting.paired",
        "AddOn.Own",
        "AddOn.add_views",
        "Blend",
        "Readout",
        "Plan(stream, replay, views)",
        "cross_entropy",
        "distillation",
        "ER.Options",
        "ERACE.Options",
        *["RAR", "MIR", "DERPlusPlus", "DVC", "OCM", "GSA", "OnPro", "Steady"],
        *["MTD", "MKD", "SDP", "SnapshotTeacher", "CCLDC"],
        "Method.prepare(stream, replay, generator)",
        "Method.loss(network, plan)",
        "Method.grow(capacity)",
        "Method.readout(teacher)",
        "Method.make_kit(network)",
        "Method.kit(network)",
        "Method.end_task",
        "Method.capturable",
        "Method.teachers",
        "Method.own_predictor",
        "Method.stores_logits",
        "Method.default_settings",
        "Method.needs_images",
        "Method.needs_boundaries",
    ],
    "data.sources": ["load_dataset"],
    "data.own": ["open_examples(path)", "find_photos(paths)"],
    "data.framing": ["Framing(crop_share, interpolation)"],
    "data.images": ["fit_image"],
    "data.layouts.base": ["Copy.at", "Copy.files", "Copy.read"],
    "data.search": ["LAYOUTS"],
    "evaluation.arrivals": ["running_accuracy(window)"],
    "evaluation.ensemble": ["Checkpoints.accuracy", "Checkpoints.by_tasks_covered(members, draws)"],
    "evaluation.footprint": ["footprint(learner)"],
    "evaluation.recording": [
        "TraceRecorder(tasks)",
        "TraceRecorder.record(step, task, split)",
        "TraceRecorder.trace",
    ],
    "evaluation.scores": ["curves(trace, predictor)", "final_scores"],
    "evaluation.trace": ["Trace.read(path)", "Trace.write(path)"],
    "experiment.config": ["load_config"],
    "experiment.folder": [
        "RunFolder(path)",
        "RunFolder.test_then_train",
        "RunFolder.task_confusion(predictor, after)",
    ],
    "experiment.run": [
        "run(track)",
        "run_seeds(config, out, track)",
        "run_together(configs, outs, track)",
    ],
    "experiment.tensorboard": ["live_curves"],
    "report.comparisons": [
        "stability_gaps",
        "accuracy_per_task",
        "stability_against_plasticity",
        "gap_to_iid",
        "decay_comparison",
        "feature_drift",
    ],
    "report.figures": [
        "accuracy_over_time(columns)",
        "accuracy_on_arrival",
        "gain_by_tasks_covered",
        "stability_gap",
        "accuracy_per_task",
        "task_confusions",
        "weighting_curves",
    ],
    "report.formats": ["to_latex"],
    "report.page": ["write_report(exports)"],
    "report.published": ["published_values"],
    "report.results": ["Report.tables", "Report.figures"],
    "report.style": ["encode(dpi)"],
    "sweep.drive": ["run_sweep(jobs, tell, estimate, ray, shard, dry_run, track)"],
    "sweep.papers": ["paper_sweep"],
}
SWEEP_OPTIONS = "--out --seeds --jobs --ray --shard --device --set --tensorboard --dry-run"
COMMAND_OPTIONS = {
    "run": "--data --method --tasks --memory --seed --model --averages --eval-every --device --precision "
    "--out --seeds --set --tensorboard",
    "report": "",
    "sweep": SWEEP_OPTIONS,
    "reproduce": f"{SWEEP_OPTIONS} --data",
    "learn": "--backbone --set",
    "predict": "--out --format",
    "export": "",
}
LEARNER_SETTINGS = """method options model frozen pooling_window seed device capture precision memory
    memory_policy batch_size replay_size passes optimizer learning_rate momentum betas weight_decay averages
    ema_warmup new_rows holdout nearest_mean discriminant centre_crop interpolation image_size mean std"""
RUN_SETTINGS = """preset data method_file first_classes declare_classes tasks class_order stream_order blur
    epochs teacher_epochs validation eval_every test_then_train ensemble_every drift_every leftovers
    checkpoint_seconds"""
METHOD_OPTIONS = {
    "steady": "adjustment weight store_first",
    "er": "store_first",
    "rar": "store_first",
    "er-ace": "mask loss_scale store_first",
    "mir": "candidates store_first",
    "der++": "alpha beta draws augment_stream",
    "dvc": "agreement candidates store_first",
    "ocm": "store_first",
    "gsa": "same_task fewest_new store_first",
    "onpro": "similarity_scale random_share mix_chance store_first",
}
ADD_ON_OPTIONS = {
    "mtd": "weight temperature decay",
    "mkd": "augment alpha weight temperature views",
    "sdp": "augment mean_age spread",
    "snapshot": "augment weight temperature",
    "ccl-dc": "label_weight weight temperature operations magnitude pairs",
}


def assert_has_attributes(instance, names):
    for name in names.split():
        attrgetter(name)(instance)


def get_return_type(path):
    return inspect.signature(resolve_name(path), eval_str=True).return_annotation


def get_field_names(dataclass_type):
    return {field.name for field in dataclasses.fields(dataclass_type)}


@pytest.mark.parametrize("module", MODULE_MEMBERS)
def test_module_members_and_keywords_exist(module):
    module_path = f"steadylearn.{module}".rstrip(".")
    for member in MODULE_MEMBERS[module]:
        name, _, keywords = member.rstrip(")").partition("(")
        value = resolve_name(f"{module_path}:{name}")
        if keywords:
            assert set(keywords.split(", ")) <= set(inspect.signature(value).parameters), member


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_options_exist(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(COMMAND_OPTIONS[command].split()) <= {option for entry in parameters for option in entry.opts}


def test_version_option_exists():
    assert any("--version" in parameter.opts for parameter in typer.main.get_command(app).params)


@pytest.mark.parametrize("preset", ["default", "soutif2023", "michel2024", "wang2024"])
def test_presets_have_all_settings(preset):
    assert_has_attributes(load_config(preset, seed=1), f"{LEARNER_SETTINGS} {RUN_SETTINGS}")


@pytest.mark.parametrize("name", METHOD_OPTIONS)
def test_method_options_exist(name):
    options = resolve_name("steadylearn.methods:METHODS")[name]().options
    assert_has_attributes(options, f"augment padding {METHOD_OPTIONS[name]}")


@pytest.mark.parametrize("name", ADD_ON_OPTIONS)
def test_add_on_options_exist(name):
    add_on = resolve_name("steadylearn.methods:ADD_ONS")[name](ER())
    assert add_on.name == name
    assert isinstance(add_on.base, ER)
    assert {"base_weight", *ADD_ON_OPTIONS[name].split()} <= set(add_on.Own.model_fields)


def test_learner_and_method_arguments_have_attributes():
    called_hooks = set()

    class InspectingMethod(ER):
        capturable = False

        def prepare(self, stream, replay, generator):
            assert_has_attributes(stream, "pixels labels weights logits join __getitem__")
            assert_has_attributes(replay, "draw fraction")
            assert "count" in inspect.signature(replay.sample).parameters
            assert {"mask", "count"} <= set(inspect.signature(replay.of_classes).parameters)
            assert_has_attributes(self.probe, "live after_step blended evaluated tasks_ended")
            called_hooks.add("prepare")
            return super().prepare(stream, replay, generator)

        def loss(self, network, plan):
            assert_has_attributes(network, "outputs head.active")
            assert_has_attributes(plan, "views to_store")
            called_hooks.add("loss")
            return super().loss(network, plan)

    learner = Learner(InspectingMethod(), model=torch.nn.Linear(3, 4), passes=1)
    learner.learn(torch.eye(3), [0, 1, 2])
    assert called_hooks == {"prepare", "loss"}
    assert_has_attributes(
        learner, "classes predictors default_predictor discarded_steps trainer.network.backbone"
    )


def test_frozen_backbone_is_accessible():
    learner = Learner(model=torch.nn.Linear(3, 4), frozen=True)
    learner.learn(torch.eye(3), [0, 1, 2])
    assert_has_attributes(learner, "trainer.encoder.network.backbone")


def test_weight_average_has_a_model():
    assert isinstance(WeightAverage(torch.nn.Linear(2, 2), "ema:0.99").model, torch.nn.Module)


def test_input_error_is_a_value_error():
    assert issubclass(resolve_name("steadylearn.errors:InputError"), ValueError)


def test_result_types_have_fields():
    assert {"finished", "failed"} <= get_field_names(get_return_type("steadylearn.sweep.drive:run_sweep"))
    assert "task_accuracy" in get_field_names(get_return_type("steadylearn.evaluation.scores:curves"))
    footprint_fields = get_field_names(get_return_type("steadylearn.evaluation.footprint:footprint"))
    assert {"parameters", "model", "models", "exemplars", "logits"} <= footprint_fields


def test_dataset_progress_and_report_have_attributes(tmp_path):
    dataset = resolve_name("steadylearn.data.sources:load_dataset")("fashion-mnist-mini")
    assert_has_attributes(dataset, "classes train.labels train.images.shape")

    progress_updates = []
    config = load_config(
        "default", method="er", model="linear", first_classes=2, tasks=2, batch_size=800, eval_every=0
    )
    run(config, tmp_path / "run", track=progress_updates.append)
    assert_has_attributes(progress_updates[-1], "accuracy step folder task done test_accuracy")

    report = resolve_name("steadylearn.report.results:Report")(tmp_path / "run")
    assert_has_attributes(report, "left_out")
    assert "01-results" in report.tables()
