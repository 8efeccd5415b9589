"""The server's queue has a place for each choice that is running or waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tinyengine.frontend.generation import Generation, all_samples
from tinyengine.server.errors import ApiError

MAX_OPEN_CHOICES = 1024  # a request has n for each of its prompts


@dataclass(eq=False)
class Booking:
    """One request's places. A choice gives up its place when it ends, read by its client or not."""

    num_choices: int
    generations: list[Generation] = field(default_factory=list)  # once its prompts are tokenised

    def num_open(self) -> int:
        return self.num_choices - sum(one.has_ended() for one in all_samples(self.generations))


class Places:
    def __init__(self) -> None:
        self._bookings: set[Booking] = set()

    @contextmanager
    def book(self, count: int) -> Iterator[Booking]:
        if count > MAX_OPEN_CHOICES:
            raise ApiError(400, f"prompts times n is {count}, and the limit is {MAX_OPEN_CHOICES}")
        if count + sum(booking.num_open() for booking in self._bookings) > MAX_OPEN_CHOICES:
            message = f"the queue has no room: it holds {MAX_OPEN_CHOICES} choices; try again soon"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._bookings.add(booking := Booking(count))
        try:
            yield booking
        finally:
            self._bookings.remove(booking)
