"""The `fsdp` dialect. No op is `Pure`: cse would merge gathers, and licm would hoist them.

An op's annotations are its attributes, and the default stands where one is absent. Its
`signature` is what MLIR itself checks: operands, results and the attributes that must be there.
A collective in flight has a type of its own, so IR that lacks a wait does not verify.
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from fsdpc.passes.ir.bindings import from_attribute, many, operand, result
from fsdpc.passes.ir.errors import InvalidIR
from fsdpc.passes.ir.kinds import Amount, CodeType, Count, Name, OfElements, Positive
from fsdpc.passes.ir.op import Op, Value

INDEX = "index"
SHARD = "!fsdp.shard"  # this rank's part of one or more weights
GATHERING = "!fsdp.gathering"  # an all-gather in flight
WHOLE = "!fsdp.whole"  # gathered weights, which compute may read
REDUCING = "!fsdp.reducing"  # a reduce-scatter or all-reduce in flight

# What a layer's forward keeps for backward, at each level of recomputation.
LEVELS = ("everything", "products and attention", "attention", "only its inputs")


class ConstantOp(Op, name="arith.constant"):
    value: int


class SubtractOp(Op, name="arith.subi"):
    pass


class Declaration(Op):
    """Gives a shard. `plan` says here what it decided for those weights, and why."""

    label: str = ""
    decision: str | None = None
    reason: str = ""


class WeightOp(Declaration, name="fsdp.weight"):
    """Declares a parameter."""

    signature = dict(fqn=ir.StringAttr, bytes=ir.IntegerAttr, shard=result(SHARD))
    fqn: str
    layer: str | None = None
    dtype: str | None = None
    reduce_dtype: str | None = None
    model: str | None = None  # of a weight that belongs to another sharded model
    frozen: bool = False
    constant: bool = False  # it does not change between calls, so it may be resident
    resident: bool = False  # it stays unsharded between calls, and its gathers send nothing
    ranks: Positive | None = None  # that share it, if not those of `fsdp.costs`
    replicas: Positive = 1
    parts: Positive = 1  # by tensor or expert parallelism. Each has `bytes`, and ranks of its own.
    link: Count = 0  # 0 for that of `fsdp.costs` itself, and k for the k-th of its `links`

    bytes: Count  # unsharded, in the form that is gathered
    shard_bytes: Count | None = None
    gradient_bytes: Count | None = None  # unsharded, as autograd gives it, if not `bytes`
    reduce_bytes: Count | None = None  # unsharded, in the dtype that is reduced
    offloaded_bytes: Count | None = None  # of a shard that lives on the host
    gather_buffer: Count = 0  # needed beside the weight, from a gather's start to its wait
    reduce_buffer: Count = 0  # likewise for a reduce-scatter
    adds_rows: bool = False  # an embedding, whose gradient adds in place; see Note [Products]
    only_casts: bool = False  # that buffer is for a cast, which a sum of gradients has had already
    product_seconds: OfElements = 0  # of the one matrix product that is its gradient, if any is

    # A weight with a `gather_dtype` may be `rounded`: all of its gathers then send codes.
    gather_dtype: CodeType | None = None
    rounded: bool = False
    code_bytes: Count = 0  # what a gather sends in place of `bytes`, with the scales
    code_buffer: Count = 0  # what it needs beyond `gather_buffer`
    code_seconds: Amount = 0.0  # to encode and decode, on the gather's stream

    # What a script sets by hand, through `fully_shard` and `FSDPModule`.
    group: str | None = None
    keep: bool | None = None  # unsharded from forward to backward
    reshard_to: Positive | None = None
    retain: bool = False
    retained: bool = False
    sync: bool = True
    all_reduce: bool = True
    most_in_flight: Count = 0  # reductions; 0 for no limit
    forward_prefetch: Sequence[str] = ()  # names of groups
    backward_prefetch: Sequence[str] = ()

    @property
    def outlives_gather(self) -> bool:
        """Whether its copy, or a part of it, may serve in place of a gather from the shards."""
        return bool(self.resident or self.retain or self.retained or self.reshard_to)


# The passes and the emitter read these from a bucket's first weight, so all must have the same.
BUCKET_SETTINGS: tuple[str, ...] = ("resident", "ranks", "replicas", "sync", "all_reduce")
BUCKET_SETTINGS += ("reshard_to", "retain", "retained")


class BucketOp(Declaration, name="fsdp.bucket"):
    """Weights that travel in one collective."""

    signature = dict(weights=many(SHARD), shard=result(SHARD))

    @staticmethod
    def fault(raw: Any) -> str:
        owners: list[Any] = [getattr(value.owner, "operation", None) for value in raw.operands]
        if not owners or any(owner is None or owner.name != "fsdp.weight" for owner in owners):
            return "takes one or more results of fsdp.weight"
        for key in ("dtype", "reduce_dtype", "group", "model"):
            if len({str(op.attributes[key]) for op in owners if key in op.attributes}) > 1:
                return f"mixes weights of different {key}"
        for key, absent in (("link", 0), ("parts", 1)):
            given = [from_attribute(op.attributes[key]) for op in owners if key in op.attributes]
            if len(set(map(str, given + [absent] * (len(owners) - len(given))))) > 1:
                return f"mixes weights of different {key}"
        return ""


class Collective(Op):
    stream: Name | None = None
    copy_stream: Name | None = None  # for an offloaded shard's copy to or from the host

    @property
    def shard(self) -> Value:
        return self.operands[0]


class AllGatherOp(Collective, name="fsdp.all_gather"):
    signature = dict(shard=operand(SHARD), pending=result(GATHERING))
    keep: bool = False  # use the previous gather's weights, and drop this one
    ahead: Count = 0  # start this many sites early
    urgent: bool = False  # start before the reductions in the same place
    ranks: Positive | None = None  # gather the parts that a reshard to this many ranks left
    retained: bool = False  # the previous step left the weights unsharded
    early: bool = False  # its first run is in the optimizer's step before, if all ranks take one


class ReduceScatterOp(Collective, name="fsdp.reduce_scatter"):
    """Averages over ranks what `fsdp.backward` has added up for these weights so far."""

    signature = dict(shard=operand(SHARD), pending=result(REDUCING))
    sink: bool = False  # drop it, and accumulate until the next one
    behind: Count = 0  # wait this many sites late


class AllReduceOp(Collective, name="fsdp.all_reduce"):
    """Sums over replicas the shards of the gradient that reduce-scatters have left."""

    signature = dict(shard=operand(SHARD), pending=result(REDUCING))


class WaitOp(Op, name="fsdp.wait"):
    """Makes the compute stream wait. A gather gives its weights, and a reduction nothing."""

    signature = dict(pending=operand(GATHERING, REDUCING), unsharded=result(WHOLE) | None)

    @property
    def start(self) -> Op | None:
        """The collective, unless it comes through the loop."""
        return self.operands[0].op

    @staticmethod
    def fault(raw: Any) -> str:
        if len(raw.operands) != 1:  # MLIR has not counted them yet
            return "takes one collective in flight"
        fits = len(raw.results) == (str(raw.operands[0].type) == GATHERING)
        return "" if fits else "has a result for a gather, and none for a reduce-scatter"


class ReshardOp(Op, name="fsdp.reshard"):
    """Frees gathered weights."""

    signature = dict(unsharded=operand(WHOLE))
    ranks: Positive | None = None  # keep one of this many parts
    retain: bool = False  # keep all, for the next step's gather that says `retained`


class MicrobatchOp(Op, name="fsdp.microbatch"):
    """Starts the microbatch with this index, or a group of `jam` from it on.

    The last group may be short. The sites of a member that it lacks are passed with no compute.
    """

    signature = dict(index=operand(INDEX))
    jam: Positive = 1


class SiteOp(Op):
    """Compute between two boundaries. It reads shards until the gathers are inserted."""

    layer: str | None = None
    member: Count = 0  # of the group; see Note [Jamming]
    seconds: OfElements = 0
    peak: OfElements = 0  # bytes of activations while it runs
    live: OfElements = 0  # and after it


class ForwardOp(SiteOp, name="fsdp.forward"):
    """The model computes from this layer's entry to the next layer's.

    Every site's `peak` and `live` are as if no layer dropped anything.
    """

    signature = dict(reads=many(SHARD, WHOLE), layer=ir.StringAttr)

    # For each level from 1 on: the bytes of activations it drops, and the time to rebuild them.
    frees: Sequence[OfElements] = ()
    recompute_seconds: Sequence[OfElements] = ()
    level: Count = 0  # an index into LEVELS
    reason: str = ""  # for the level, or for having none to choose from
    input_bytes: OfElements = 0  # that only its backward reads; see Note [Parked inputs]
    offload: bool = False  # those wait on the host
    # It runs so many tokens at a time, unless all of them take at most `room`; see Note [Tiles].
    tile: Count = 0
    room: Count = 0


class LossOp(SiteOp, name="fsdp.loss"):
    """The user's code between forward and backward."""

    chunk: Positive | None = None  # a loss on a head's logits takes this many tokens at a time


class BackwardOp(SiteOp, name="fsdp.backward"):
    """Autograd computes until this layer has added to the gradients of `writes`."""

    signature = dict(reads=many(SHARD, WHOLE), writes=many(SHARD), layer=ir.StringAttr)
    operandSegmentSizes: Sequence[Count]  # how many operands it reads, and how many it writes
    # What the products of its weights read: its bytes, and the time to copy it for later.
    operand_bytes: OfElements = 0
    operand_seconds: OfElements = 0


class ProductsOp(SiteOp, name="fsdp.products"):
    """Computes the matrix products that this layer's backward left, and so completes `writes`."""

    signature = dict(reads=many(SHARD, WHOLE), writes=many(SHARD), layer=ir.StringAttr)
    operandSegmentSizes: Sequence[Count]


class RecomputeOp(Op, name="fsdp.recompute"):
    """Rebuilds what this layer's latest forward dropped, for the backward that follows at once."""

    signature = dict(reads=many(SHARD, WHOLE), layer=ir.StringAttr, level=ir.IntegerAttr)

    layer: str
    level: Positive
    member: Count = 0


class ReloadOp(Op, name="fsdp.reload"):
    """Starts to copy back what this layer's latest forward offloaded. Its backward waits for it."""

    signature = dict(layer=ir.StringAttr)

    layer: str
    member: Count = 0


class UpdateOp(Op, name="fsdp.update"):
    """The optimizer's step, which changes these weights. It is the step's last op, if it is there.

    `fsdp.costs` has its time and its temporaries. The next step's `early` gathers run inside it.
    """

    signature = dict(weights=many(SHARD))


def backward_of(sites: Sequence[SiteOp]) -> dict[ForwardOp, BackwardOp]:
    """Pairs each call of a layer with its backward, which takes the latest call first."""
    calls: dict[tuple[str | None, int], list[ForwardOp]] = {}
    pairs = {}
    for op in sites:
        if isinstance(op, ForwardOp):
            calls.setdefault((op.layer, op.member), []).append(op)
        elif isinstance(op, BackwardOp) and calls.get((op.layer, op.member)):
            pairs[calls[op.layer, op.member].pop()] = op
    return pairs


def weights_of(shard: Value) -> list[WeightOp]:
    if not isinstance(op := shard.op, Declaration):
        raise InvalidIR("A shard must come straight from fsdp.weight or fsdp.bucket.")
    return [op] if isinstance(op, WeightOp) else [w for v in op.operands for w in weights_of(v)]


def settings_of(shard: Value) -> WeightOp:
    """The weights of a bucket share their settings, so the first stands for all."""
    return settings_of(shard.op.operands[0]) if type(shard.op) is BucketOp else weights_of(shard)[0]


def name_of(shard: Value) -> str:
    assert isinstance(shard.op, Declaration)
    return shard.op.label or settings_of(shard).fqn
