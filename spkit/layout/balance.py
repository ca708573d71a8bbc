"""Where the tokens of packed documents go, so that every rank has as much attention to compute."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from heapq import nsmallest
from itertools import pairwise
from typing import NamedTuple

from spkit.layout.spans import Spans, intersection, union

_WORK_SLACK_PERMILLE = 15  # how far above the mean a rank's work may go, to save bytes
_BEAM_SIZE = 1500  # its width, times ranks and documents
_MOST_SEARCHED_RANKS, _MOST_SEARCHED_DOCUMENTS = 64, 2000  # beyond these, a rank is filled in the first way found


def per_document(bounds: Sequence[int], world_size: int) -> list[Spans]:
    """Each document in 2P chunks, of which rank r gets r and 2P-1-r. Its last tokens are dealt out to ranks in turn."""
    held: list[list[range]] = [[] for _ in range(world_size)]
    dealt = 0
    for start, stop in pairwise(bounds):
        chunk_len = (stop - start) // (2 * world_size)
        for chunk in range(2 * world_size if chunk_len else 0):
            first = start + chunk * chunk_len
            held[min(chunk, 2 * world_size - 1 - chunk)].append(range(first, first + chunk_len))
        for token in range(start + 2 * world_size * chunk_len, stop):
            held[dealt % world_size].append(range(token, token + 1))
            dealt += 1
    return [union(spans) for spans in held]


class _Piece(NamedTuple):
    """Tokens `start` to `stop` of a document, counted from its first. Pieces sort by their mean work a token."""

    weight: int
    first: int  # the document's position in the pack
    length: int  # the document's
    start: int
    stop: int
    causal: bool

    @classmethod
    def of(cls, first: int, length: int, start: int, stop: int, causal: bool) -> "_Piece":
        return cls(start + stop + 1 if causal else 2 * length, first, length, start, stop, causal)

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def work(self) -> int:
        return self.tokens * self.weight // 2

    @property
    def keys_seen(self) -> int:
        return self.stop if self.causal else self.length

    def part(self, start: int, stop: int) -> "_Piece":
        return _Piece.of(self.first, self.length, start, stop, self.causal)

    def head(self, tokens: int) -> "_Piece":
        return self.part(self.start, self.start + tokens)

    def tail(self, tokens: int) -> "_Piece":
        return self.part(self.stop - tokens, self.stop)

    def longest_tail(self, is_too_much: Callable[["_Piece"], bool]) -> "_Piece":
        return self.tail(bisect_left(range(1, self.tokens + 1), True, key=lambda n: is_too_much(self.tail(n))))


class _Limits(NamedTuple):
    """Of one rank."""

    tokens: int
    work: int


@dataclass(frozen=True)
class _Deal:
    """The pieces of the ranks filled so far, and those that are left, lightest first."""

    by_rank: tuple[list[_Piece], ...]
    left: list[_Piece]
    tokens_left: int
    work_left: int
    rows_fetched: int  # of K and V, by the filled ranks


def balanced(bounds: Sequence[int], world_size: int, causal: bool) -> list[Spans]:
    """Fill one rank after another, from the heaviest pieces left and from the lightest.

    Some mix of those two has just the mean work, so the work always evens out. What costs bytes is to cut a document,
    and a beam search chooses where to do that.
    """
    if len(bounds) == 2:
        return _zigzag(bounds[1], world_size)
    documents, limits = _documents(bounds, world_size, causal)
    deals = [_Deal((), documents, bounds[-1], sum(document.work for document in documents), 0)]
    searches = world_size <= _MOST_SEARCHED_RANKS and len(documents) <= _MOST_SEARCHED_DOCUMENTS
    fewest = cache(partial(_fewest_rows, limits=limits))

    for ranks_left in range(world_size, 0, -1):
        options = (_dealt(deal, pieces) for deal in deals for pieces in _fillings(deal, ranks_left, limits.work))
        if searches:
            width = max(_BEAM_SIZE // (world_size * len(documents)), 1)
            deals = nsmallest(width, options, key=lambda deal: deal.rows_fetched + sum(map(fewest, deal.left)))
        else:
            deals = [next(options)]
    return [union(range(p.first + p.start, p.first + p.stop) for p in pieces) for pieces in deals[0].by_rank]


def _zigzag(seq_len: int, world_size: int) -> list[Spans]:
    """For one document, with early chunks a token shorter where that keeps a shard to ceil(S/P)."""
    shard_len, spans = -(-seq_len // world_size), []
    early, late = shard_len // 2, shard_len - shard_len // 2
    for rank in range(world_size):
        start = world_size * early + (world_size - 1 - rank) * late
        chunks = range(rank * early, (rank + 1) * early), range(start, start + late)
        spans.append(intersection(chunks, (range(seq_len),)))
    return spans


def fewest_rows(bounds: Sequence[int], world_size: int, causal: bool = True) -> int:
    """A lower bound on the K/V rows sent by any layout that is as even, in tokens and work, as `balanced` must be."""
    documents, limits = _documents(bounds, world_size, causal)
    return sum(_fewest_rows(document, limits) for document in documents)


def _documents(bounds: Sequence[int], world_size: int, causal: bool) -> tuple[list[_Piece], _Limits]:
    documents = sorted(_Piece.of(start, stop - start, 0, stop - start, causal) for start, stop in pairwise(bounds))
    work = sum(document.work for document in documents) * (1000 + _WORK_SLACK_PERMILLE)
    return documents, _Limits(-(-bounds[-1] // world_size), -(-work // (1000 * world_size)))


def _fewest_rows(piece: _Piece, limits: _Limits) -> int:
    """A rank fetches all keys up to its last query. At best, each takes all it may from the end of the rest."""

    def is_too_much(part: _Piece) -> bool:
        return part.tokens > 1 and (part.tokens > limits.tokens or part.work > limits.work)

    rows = 0
    while is_too_much(piece):
        taken = piece.longest_tail(is_too_much).tokens
        rows += piece.keys_seen - taken
        piece = piece.head(piece.tokens - taken)
    return rows + piece.keys_seen - piece.tokens


class _Lightest:
    """The first tokens of sorted pieces, up to a rank's room."""

    def __init__(self, pieces: list[_Piece], room: int) -> None:
        self.pieces, self.tokens_before, self.work_before = pieces, [0], [0]
        for piece in pieces:
            self.tokens_before.append(self.tokens_before[-1] + piece.tokens)
            self.work_before.append(self.work_before[-1] + piece.work)
            if self.tokens_before[-1] >= room:
                break

    def _cut(self, tokens: int) -> tuple[int, _Piece]:
        whole = max(bisect_left(self.tokens_before, tokens) - 1, 0)
        return whole, self.pieces[whole].head(tokens - self.tokens_before[whole])

    def take(self, tokens: int) -> list[_Piece]:
        whole, last = self._cut(tokens)
        return [*self.pieces[:whole], last]

    def work(self, tokens: int) -> int:
        whole, last = self._cut(tokens)
        return self.work_before[whole] + last.work

    def pieces_needed(self, tokens: int) -> int:
        return self._cut(tokens)[0] + 1


def _fillings(deal: _Deal, ranks_left: int, most_work: int) -> Iterator[list[_Piece]]:
    """Ways to fill the next rank that leave the others no more work than they may do."""
    if ranks_left == 1 or not deal.left:
        yield deal.left
        return
    limits = _Limits(-(-deal.tokens_left // ranks_left), max(most_work, -(-deal.work_left // ranks_left)))
    least_work = deal.work_left - (ranks_left - 1) * limits.work
    mixes = _mixes(deal.left, limits)
    yield next(mixes)
    yield from (mix for mix in mixes if least_work <= sum(piece.work for piece in mix) <= limits.work)


def _mixes(pieces: list[_Piece], limits: _Limits) -> Iterator[list[_Piece]]:
    """Heavy pieces whole, perhaps the tail of one more, and then the lightest. The first has at least the mean work."""
    room, budget = limits
    lightest, heavy, top = _Lightest(pieces, room), [], len(pieces)

    def is_too_much(piece: _Piece) -> bool:
        return piece.tokens > room or piece.work + lightest.work(room - piece.tokens) > budget

    while room and top >= lightest.pieces_needed(room):
        piece = pieces[top - 1]
        if not is_too_much(piece):
            heavy.append(piece)
            room, budget, top = room - piece.tokens, budget - piece.work, top - 1
            continue
        tail = piece.longest_tail(is_too_much)
        *light, gap = lightest.take(room - tail.tokens)
        yield [*heavy, tail, *light, gap]
        # The keys of this document's head are fetched anyway, so it can fill the last gap without another cut.
        if gap.first != piece.first and gap.tokens <= piece.tokens - tail.tokens:
            yield [*heavy, tail, *light, piece.head(gap.tokens)]
        top = bisect_left(pieces, True, hi=top - 1, key=is_too_much)  # or on to the heaviest that fits whole
    yield [*heavy, *lightest.take(room)]


def _dealt(deal: _Deal, pieces: list[_Piece]) -> _Deal:
    taken = [piece for piece in pieces if piece.tokens]
    by_document: dict[int, list[_Piece]] = {}
    for piece in taken:
        by_document.setdefault(piece.first, []).append(piece)

    left = [piece for piece in deal.left if piece.first not in by_document]
    for rest in (piece for piece in deal.left if piece.first in by_document):
        for part in by_document[rest.first]:  # each is from one of its ends
            rest = rest.part(part.stop, rest.stop) if part.start == rest.start else rest.part(rest.start, part.start)
        if rest.tokens:
            insort(left, rest)

    tokens, work = sum(piece.tokens for piece in taken), sum(piece.work for piece in taken)
    fetched = sum(max(part.keys_seen for part in parts) for parts in by_document.values()) - tokens
    return _Deal(
        (*deal.by_rank, taken), left, deal.tokens_left - tokens, deal.work_left - work, deal.rows_fetched + fetched
    )
