"""Keeps the ranks' collectives paired, whatever each rank's model does.

Note [Agreements]
At an agreement every rank posts one small message on the host. Between two agreements all ranks run
exactly the same collectives: those of one agreed program, to its end, or none.

A rank that needs a collective which the program does not offer runs the rest of the program with
no compute, and posts a request. The others see it at their next agreement, and serve it. No rank
leaves a forward or backward before all have posted that they are done. So a program that fits
the model makes it fast, and one that does not still gives the right answer.

Ranks that agree exchange a digest of their posts, and details that are merged on the way. The
posts themselves travel only when they differ.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from fsdpc.runtime.comm.channel import Channel, Merge, Ranks, first
from fsdpc.runtime.comm.errors import PeerFailed, RanksDisagree

OPEN, CLOSE, REQUEST = "start", "finish", "request"
MAY_GO_ALONE = "may_go_alone"  # a key of a subject; see Note [Lone ranks]
IN_TURN = "in_turn"  # likewise: the request writes, so a lower rank's work ends before it begins
Subject = dict[str, Any]


class Post(NamedTuple):
    kind: str
    depth: int  # how many scopes the rank is in
    subject: Subject  # equal on all ranks, unless they disagree
    detail: Any = None  # each rank's own
    merge: Merge = first  # of the details

    def digest(self) -> str:
        return hashlib.blake2b(json.dumps(self[:3]).encode(), digest_size=7).hexdigest()


class Agreed(NamedTuple):
    detail: Any  # of all ranks, merged


def agree(channel: Channel, post: Post, serve: Callable[[list[Subject]], list[Any]]) -> Any:
    """Posts until `post` is granted, and has `serve` run the requests of any rank meanwhile.

    A request returns what `serve` gave for it. Anything else returns `Agreed`, or None if this rank
    is to go on alone while others wait, as when it generates more tokens than they do.
    """
    digest = post.digest()

    def merge(a: Any, b: Any) -> Any:
        return [digest, post.merge(a[1], b[1])] if a[0] == b[0] == digest else [None, None]

    while True:
        with channel.waits.on(f"to {_describe(post)}"):
            alike, detail = _awaited(post, channel.reduce, [digest, post.detail], merge)
        if alike:
            return serve([post.subject])[0] if post.kind == REQUEST else Agreed(detail)
        tally = [(Post(*each), ranks) for each, ranks in _awaited(post, channel.tally, post[:3])]
        requests = [each.subject for each, _ in tally if each.kind == REQUEST]
        if any(each.get(IN_TURN) for each in requests):
            busy = (p for p, _ in tally if p.kind == REQUEST or _may_go_alone(p))
            requests = [lowest.subject] if (lowest := next(busy)).kind == REQUEST else []
        if requests:
            distinct = [each for i, each in enumerate(requests) if each not in requests[:i]]
            answers = serve(distinct)
            if post.kind == REQUEST and post.subject in distinct:
                return answers[distinct.index(post.subject)]
            continue
        if any(_may_go_alone(each) for each, _ in tally):
            if _may_go_alone(post):
                return None
            continue
        depths = [each.depth for each, _ in tally if each.kind == OPEN]
        if not depths or min(depths) == 0:
            raise RanksDisagree(_difference(tally))
        if post.kind == OPEN:
            return None


def _may_go_alone(post: Post) -> bool:
    return post.kind == OPEN and MAY_GO_ALONE in post.subject


def _awaited(post: Post, exchange: Callable[..., Any], *args: Any) -> Any:
    try:
        return exchange(*args)
    except RuntimeError as error:
        raise PeerFailed(
            f"fsdpc waited for the other ranks to {_describe(post)}, but one did not arrive. "
            "Look for an earlier error on another rank, or for a collective in the model's own "
            f"code while the ranks took different branches. The backend said: {error}"
        ) from error


def _describe(post: Post, fields: list[str] | None = None) -> str:
    subject = post.subject
    verb = "run" if post.kind == REQUEST else post.kind
    details = ", ".join(f"{name}={subject[name]!r}" for name in fields or () if name in subject)
    return f"{verb} {subject['what']}" + (f" with {details}" if details else "")


def _difference(tally: list[tuple[Post, Ranks]]) -> str:
    posts = [post for post, _ in tally]
    alike = all(post.subject["what"] == posts[0].subject["what"] for post in posts)
    fields = [
        name
        for name in dict.fromkeys(name for post in posts for name in post.subject)
        if alike and any(post.subject.get(name) != posts[0].subject.get(name) for post in posts)
    ]
    lines = [f"  {ranks} came to {_describe(post, fields)}" for post, ranks in tally]
    advice = (
        "Every rank must build the same model and run the same forwards and backwards. "
        "For unequal numbers of microbatches, use fsdpc.forward_backward."
    )
    return "\n".join(["The ranks disagree:", *lines[:16], advice])
