"""Two processes train through gloo on the loopback interface."""

import copy
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from harness import Compiled
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

PROCESSES = 2


class Model(torch.nn.Sequential):
    def forward(self, x):  # Dynamo doesn't start tracing in torch's own code
        return super().forward(x)


def train(model, run, batches):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimiser.zero_grad()
        run(batch).square().mean().backward()
        optimiser.step()


def worker(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(16, 32),
        torch.nn.LayerNorm(32),
        torch.nn.GELU(),
        torch.nn.Linear(32, 8),
    ]
    alone, batches = Model(*layers), torch.randn(2, PROCESSES, 6, 16)
    replicated, sharded = copy.deepcopy(alone), copy.deepcopy(alone)
    train(alone, alone, batches)

    compiled = Compiled(DistributedDataParallel(replicated), fullgraph=False)
    train(replicated, compiled, batches[:, rank])
    torch.testing.assert_close(list(replicated.parameters()), list(alone.parameters()))
    assert any("layer_norm_backward" in kernel.name for kernel in compiled.kernels)

    compiled = Compiled(
        fully_shard(sharded, mesh=init_device_mesh("cpu", (PROCESSES,))), fullgraph=False
    )
    train(sharded, compiled, batches[:, rank])
    torch.testing.assert_close(
        [p.full_tensor() for p in sharded.parameters()], list(alone.parameters())
    )
    assert any("layer_norm_backward" in kernel.name for kernel in compiled.kernels)
    dist.barrier()  # or one may close its sockets under the other's last collective
    dist.destroy_process_group()


def test_ddp_and_fsdp2_train_as_one_process_does(tmp_path):
    command = [sys.executable, __file__, tmp_path / "rendezvous"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    workers = [subprocess.Popen([*command, str(n)], env=environment) for n in range(PROCESSES)]
    try:
        assert [process.wait(timeout=600) for process in workers] == [0] * PROCESSES
    finally:
        for process in workers:
            process.kill()


if __name__ == "__main__":
    worker(int(sys.argv[2]), sys.argv[1])
