"""``subpixel run --device cpu``, on scripts that were written for CUDA."""

import pytest
import torch

RUN = ("-m", "subpixel", "run")
SCRIPT = """
import concurrent.futures, copy, sys, warnings
assert "torch" not in sys.modules
import torch
from torch import nn
import layer

warnings.simplefilter("error", UserWarning)
assert torch.cuda.is_available() and torch.cuda.device_count() == 1
torch.cuda.set_device(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
x = torch.ones(2, 3)
made = [
    x.cuda(), x.cuda(0, non_blocking=True), x.to("cuda"), x.to(1), x.to(device="cuda:1"), x.pin_memory(),
    x.to(torch.device("cuda", 0), torch.float32), x.to(x.get_device()), x.new_ones(2, 3, device="cuda"),
    torch.ones(2, 3, device=0), torch.ones(2, 3, pin_memory=True), torch.as_tensor(x.numpy(), device="cuda"),
    torch.cuda.FloatTensor(2, 3).fill_(1), x.double().type(torch.cuda.FloatTensor),
    x.double().type("torch.cuda.FloatTensor"), torch.load("gpu.pt"), torch.load("gpu.pt", "cuda:0"),
    torch.load("gpu.pt", map_location=lambda storage, location: storage.cuda(0)),
    concurrent.futures.ThreadPoolExecutor().submit(lambda: torch.ones(2, 3, device="cuda")).result(),
]
for each in made:
    torch.testing.assert_close(each, x)
assert torch.device("cuda") == x.device and x.to("meta").is_meta
generator = torch.Generator(device="cuda").manual_seed(0)
assert isinstance(generator, torch.Generator) and torch.rand(1, generator=generator, device="cuda") < 1

model = nn.DataParallel(nn.Linear(3, 1, bias=False, device="cuda"), device_ids=[0, 1]).cuda().to("cuda")
assert list(copy.deepcopy(model).state_dict()) == ["module.weight"]
scaler, start, end = torch.amp.GradScaler("cuda"), torch.cuda.Event(True), torch.cuda.Event(True)
start.record()
for batch in torch.utils.data.DataLoader(x, batch_size=2, pin_memory=True, num_workers=1):
    with torch.autocast("cuda", torch.float16), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        loss = layer.Double.apply(model(batch.cuda())).sum()
    scaler.scale(loss).backward()
torch.cuda.current_stream().synchronize()
torch.cuda.synchronize()
end.record()
torch.testing.assert_close(model.module.weight.grad, torch.full((1, 3), 4.0))
assert start.elapsed_time(end) > 0 and not x.is_cuda
torch.cuda.empty_cache()
print(torch.cuda.get_device_name(0), torch.cuda.max_memory_allocated())
"""
LAYER = """
import torch, MultiScaleDeformableAttention

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_cuda
        return grad * torch.tensor(2.0, device="cuda")
"""
TRAINING = """
import torch
from torch import distributed, nn

def train(rank):
    distributed.init_process_group("nccl", init_method="file://STORE", rank=rank, world_size=1)
    torch.set_default_device("cuda")
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(rank), device_ids=[rank])
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 0.5), torch.cuda.amp.GradScaler()
    before = model.module.bias.item()
    with torch.cuda.amp.autocast():
        scaler.scale(torch.jit.script(nn.Identity())(model(torch.ones(1, 2))).sum()).backward()
    scaler.step(optimiser)
    scaler.update()
    distributed.barrier(device_ids=[rank])
    double = torch.compile(lambda x: 2 * x.cuda().to("cuda"), backend="eager")
    print(round(before - model.module.bias.item(), 1), double(torch.ones(1)).item())
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train)
"""


def test_a_script_for_cuda_runs_and_the_report_says_so(python, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(torch.ones(2, 3), tmp_path / "gpu.pt")
    assert b"cuda:3" in (tmp_path / "gpu.pt").read_bytes()
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "layer.py").write_text(LAYER)
    done = python(*RUN, "--device", "cpu", "--report", "train.py")
    assert done.stdout == "CPU 0\n" and "--device cpu was on" in done.stderr


@pytest.mark.slow
def test_it_is_off_by_default(python, tmp_path):
    (tmp_path / "train.py").write_text("import torch\nprint(torch.device('cuda'))")
    done = python(*RUN, "--report", "train.py")
    assert done.stdout == "cuda\n" and "--device" not in done.stderr


@pytest.mark.slow
def test_distributed_training_in_a_spawned_worker(python, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING.replace("STORE", (tmp_path / "store").as_posix()))
    assert python(*RUN, "--device", "cpu", "train.py").stdout == "0.5 2.0\n"
