"""Keeps the ranks' collectives paired, whatever each rank's model does.

Note [Meetings]
At a meeting every rank posts one small message on the host. Between two meetings all ranks run
exactly the same collectives: those of one agreed program, to its end, or none.

A rank that needs a collective which the program does not offer runs the rest of the program with
no compute, and posts a request. The others see it at their next meeting, and serve it. No rank
leaves a forward or backward before all have posted that they are done. So a program that fits
the model makes it fast, and one that does not still gives the right answer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fsdpc.runtime.channel import Channel
from fsdpc.runtime.errors import PeerFailed, RanksDisagree

OPEN, CLOSE, REQUEST = "start", "finish", "request"


class Post(NamedTuple):
    kind: str
    depth: int  # how many scopes the rank is in
    subject: dict[str, Any]  # equal on all ranks, unless they disagree
    detail: Any = None  # each rank's own


def meet(channel: Channel, post: Post, serve: Callable[[dict[str, Any]], Any]) -> Any:
    """Posts until `post` is granted, and serves the requests of others meanwhile.

    A request returns what `serve` gave. Anything else returns every rank's detail, or None if
    this rank is to go on alone while others wait, as when it generates more tokens than they do.
    """
    while True:
        try:
            posts = [Post(*each) for each in channel.exchange(post)]
        except RuntimeError as error:
            raise PeerFailed(
                f"fsdpc waited for the other ranks to {_describe(post)}, but one did not arrive. "
                "Look for an earlier error on another rank, or for a collective in the model's own "
                f"code while the ranks took different branches. The backend said: {error}"
            ) from error
        if any(each.kind == REQUEST for each in posts):
            served: list[dict[str, Any]] = []
            answer = None
            for each in posts:
                if each.kind == REQUEST and each.subject not in served:
                    served.append(each.subject)
                    if post.kind == REQUEST and each.subject == post.subject:
                        answer = serve(each.subject)
                    else:
                        serve(each.subject)
            if post.kind == REQUEST:
                return answer
        elif all(each[:3] == posts[0][:3] for each in posts):
            return [each.detail for each in posts]
        else:
            depths = [each.depth for each in posts if each.kind == OPEN]
            if not depths or min(depths) == 0:
                raise RanksDisagree(_difference(posts))
            if post.kind == OPEN:
                return None


def _describe(post: Post, fields: list[str] | None = None) -> str:
    subject = post.subject
    verb = "run" if post.kind == REQUEST else post.kind
    details = ", ".join(f"{name}={subject[name]!r}" for name in fields or () if name in subject)
    return f"{verb} {subject['what']}" + (f" with {details}" if details else "")


def _difference(posts: list[Post]) -> str:
    alike = all(post.subject["what"] == posts[0].subject["what"] for post in posts)
    fields = [
        name
        for name, value in posts[0].subject.items()
        if alike and any(post.subject.get(name) != value for post in posts)
    ]
    ranks: dict[str, list[int]] = {}
    for rank, post in enumerate(posts):
        ranks.setdefault(_describe(post, fields), []).append(rank)
    lines = [f"  {name_ranks(members)} came to {what}" for what, members in ranks.items()]
    advice = "Every rank must build the same model and run the same forwards and backwards."
    return "\n".join(["The ranks disagree:", *lines, advice])


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
