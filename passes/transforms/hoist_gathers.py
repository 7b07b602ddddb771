"""Keeps unsharded weights from one microbatch to the next."""

from dataclasses import dataclass

from fsdpc.passes.ir.dialect import AllGatherOp, WaitOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import refuse_reshards


@dataclass(frozen=True)
class HoistGathers:
    """Needs `peel` and `keep-weights`. Afterwards no gather says `keep`.

    Weights that are never resharded are gathered in the first microbatch alone. Those kept only
    from a backward to the next forward are carried round the loop.

        %a = gather; for { %b = gather {keep} }; %c = gather {keep}    =>    %a = gather; for { }
    """

    needs = ("keep-weights",)

    def __call__(self, step: Step) -> None:
        segments = step.segments()
        if len(segments) != 3:
            return
        refuse_reshards(step)
        first, body, last = (_by_shard(step, ops) for ops in segments)
        replaced: dict[Value, Value] = {}
        carried, dropped = [], set[Op]()
        for shard, pairs in body.items():
            if not pairs[0][0].keep:
                continue
            if shard not in first or shard not in last or not last[shard][0][0].keep:
                raise BrokenRule("precondition", pairs[0][0], "must be kept in both copies")
            dropped |= {*pairs[0], *last[shard][0]}
            initial, final = first[shard][-1][1].result, pairs[-1][1].result
            uses = (pairs[0][1].result, last[shard][0][1].result)
            if len(pairs) == 1:
                replaced |= dict.fromkeys(uses, initial)
            else:
                carried.append(((initial, final), uses))
        values = step.carry([pair for pair, _ in carried])
        for (_, uses), new in zip(carried, values, strict=True):
            replaced.update(zip(uses, new, strict=True))
        step.remove(dropped)
        step.replace_uses(replaced)
        step.commit()


def _by_shard(step: Step, ops: list[Op]) -> dict[Value, list[tuple[AllGatherOp, WaitOp]]]:
    result: dict[Value, list[tuple[AllGatherOp, WaitOp]]] = {}
    for gather, wait in step.gathers(ops):
        result.setdefault(gather.shard, []).append((gather, wait))
    return result
