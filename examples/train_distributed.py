"""Train a small GPT on several processes, with DDP or FSDP2.

    torchrun --nproc-per-node 2 examples/train_distributed.py [--fsdp]

Each process takes a GPU if there are enough, and the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist
from gpt import GPT, batches, loss_of
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--fsdp", action="store_true", help="shard the weights with FSDP2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--inner", default="inductor", help="the backend that gets the graphs")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = GPT().to(device)
    options = {"dtype": "bf16", "inner": args.inner}
    if args.fsdp:
        mesh = dist.init_device_mesh(device.type, (ranks,))
        for block in model.blocks:
            block.compile(backend="amp_fx", options=options)
            fully_shard(block, mesh=mesh)
        program = fully_shard(model, mesh=mesh)
    else:
        program = torch.compile(DistributedDataParallel(model), backend="amp_fx", options=options)

    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step, global_batch in enumerate(batches(args.steps, 8 * ranks, 64), 1):
        batch = global_batch.chunk(ranks)[rank].to(device)
        loss = loss_of(program(batch[:, :-1]), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, args.steps) or step % 10 == 0:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total.item() / ranks:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
