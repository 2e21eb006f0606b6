"""Decoding the next chunk of images while the caller encodes the current one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice


def map_ahead[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, but compute the next result in a thread while the caller uses the current one.

    `items` is iterated in the calling thread. A single item needs no thread.

    Examples:
        >>> list(map_ahead(str, range(3)))
        ['0', '1', '2']
    """
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    with ThreadPoolExecutor(1) as executor:
        current = executor.submit(function, first_items[0])
        for item in chain(first_items[1:], iterator):
            result, current = current.result(), executor.submit(function, item)
            yield result
        yield current.result()
