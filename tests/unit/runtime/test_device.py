"""Support for devices and platforms other than the one that runs the tests."""

import sys
from importlib.resources import files

import pytest
import torch
import yaml
from support import QUICK_OVERRIDES, create_random_backbone, make_toy_features, run
from torch.utils._python_dispatch import TorchDispatchMode

from gzsl.config.params import load_params
from gzsl.errors import GzslError
from gzsl.estimators import HybridClassifier
from gzsl.finetune.train_step import TrainStep
from gzsl.hybrid.trainer import Trainer
from gzsl.runtime import distributed, operators
from gzsl.runtime.device import Runtime

CPU_FP32 = Runtime(torch.device("cpu"), torch.float32, 1)


class OperatorRecorder(TorchDispatchMode):
    """Records the names of dispatched operators, and rejects float64, which MPS lacks."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert all(getattr(arg, "dtype", None) != torch.float64 for arg in args), func
        self.names.add(func.name())
        return func(*args, **(kwargs or {}))


class SynchronousExecutor:
    map = staticmethod(map)


def find_missing_kernels(operator_names, backend):
    """Return the ATen operators that have no kernel for `backend` in torch's dispatch table."""
    table_path = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table_path.read_text(), yaml.CSafeLoader)
    entry_by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has_kernel(entry):
        dispatch_keys = " ".join(entry.get("dispatch", {}))
        if backend in dispatch_keys.replace(",", "").split() or "Composite" in dispatch_keys:
            return True
        if delegate := entry.get("structured_delegate"):
            return has_kernel(entry_by_name[delegate])
        return "ufunc_inner_loop" in entry if dispatch_keys else True

    aten_names = [
        name.removeprefix("aten::") for name in operator_names if name.startswith("aten::")
    ]
    return sorted(
        name for name in aten_names if "for_cpu" not in name and not has_kernel(entry_by_name[name])
    )


def test_training_operators_have_mps_and_cuda_kernels(tmp_path, monkeypatch):
    recorder = OperatorRecorder()
    original_step = Trainer.step

    def record_step(trainer):
        with recorder:
            return original_step(trainer)

    monkeypatch.setattr(Trainer, "step", record_step)
    features, labels, is_train, descriptors = make_toy_features()
    for method, adversary in (("contrastive", "logistic"), ("basic", "wasserstein")):
        overrides = {"hybrid.method": method, "hybrid.adversary": adversary, "hybrid.steps": 1}
        HybridClassifier(descriptors, QUICK_OVERRIDES | overrides).fit(
            features[is_train], labels[is_train]
        )
    pixels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8)
    for name in ("test_vit", "test_resnet", "test_convnext"):
        backbone = create_random_backbone(name, tmp_path).with_size(32)
        head = torch.nn.Linear(backbone.width, 2)
        train_step = TrainStep(backbone, head, load_params().train_lowres, CPU_FP32)
        with recorder:
            train_step.step(pixels, torch.arange(2), 2, SynchronousExecutor)
    assert len(recorder.names) > 60
    assert find_missing_kernels(["aten::_cudnn_rnn"], "MPS") == ["_cudnn_rnn"]
    assert find_missing_kernels(recorder.names, "MPS") == []
    assert find_missing_kernels(recorder.names, "CUDA") == []


def test_train_step_runs_without_foreach_clipping_kernels(tmp_path):
    """Like MPS, the meta device has no foreach kernels for gradient clipping."""
    backbone = create_random_backbone("test_vit", tmp_path).with_size(32)
    runtime = Runtime(torch.device("meta"), torch.float32, 1)
    train_step = TrainStep(backbone, torch.nn.Linear(64, 2), load_params().train_lowres, runtime)
    train_step.optimiser = torch.optim.SGD(train_step.weights)
    metrics = train_step.step(torch.zeros(2, 32, 32, 3), torch.arange(2), 2, SynchronousExecutor)
    assert metrics["loss"].is_meta


def test_tensor_lists_are_copied_and_added_in_place():
    targets = [torch.full((2,), 9.0), torch.full((1,), 9.0)]
    sources = [torch.ones(2), torch.tensor([3.0])]
    operators.copy_each(targets, sources)
    operators.add_each(targets, sources)
    assert [target.tolist() for target in targets] == [[2, 2], [6]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that is counted but unusable")
def test_unusable_gpu_falls_back_to_cpu_unless_requested(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert Runtime.from_settings().device.type == "cpu"
    assert "using the CPU" in capsys.readouterr().err
    with pytest.raises(GzslError, match="cannot use cuda"):
        Runtime.from_settings(load_params(changes={"runtime.device": "cuda"}).runtime)


@pytest.mark.slow
def test_bf16_without_hardware_support(trained):
    limit_isa = ("env", "ONEDNN_MAX_CPU_ISA=AVX2", "ATEN_CPU_CAPABILITY=avx2")
    command = ("gzsl", "predict", "models/gzsl", "shapes/images/red on sky", "--precision", "bf16")
    assert run(trained, *limit_isa, *command).count(",red on sky,") >= 5


def test_windows_returns_the_exit_status_of_torchrun(monkeypatch):
    params = load_params(changes={"runtime.processes": 2})
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr("subprocess.call", lambda command, env: 3)
    with pytest.raises(SystemExit, match="3"):
        distributed.run_distributed(print)(params)
