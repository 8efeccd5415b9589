"""From deliveries of tokens to OpenAI's reply objects. A whole reply is one delivery a sample."""

import time
import uuid
from abc import ABC, abstractmethod
from functools import cache, partial
from itertools import accumulate
from typing import Any

from tinyengine.frontend.async_calls import Delivery
from tinyengine.frontend.detokenizer import PLAIN_DECODING, token_bytes
from tinyengine.frontend.generation import Generation
from tinyengine.protocol import Logprobs
from tinyengine.server.bodies import ChatBody, CompletionBody

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Spelling:
    """How single tokens are shown."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.as_bytes = cache(partial(token_bytes, tokenizer))

    def text(self, token: int) -> str:
        """A special token adds nothing to a text, and here has its name."""
        try:
            text = self.as_bytes(token).decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.as_bytes(token))
        return text or self.tokenizer.convert_ids_to_tokens(token) or f"token_id:{token}"

    def offsets(self, tokens: list[int], text: str) -> list[int]:
        """Where each token starts in the text that they were made from."""
        data, position, offsets = text.encode(), 0, [0]
        for token in tokens:
            # A tokenizer may add a special token, or a space, that is not in the text.
            spelled = self.as_bytes(token) or self.text(token).encode()
            forms = (spelled, spelled.removeprefix(b" "), self.as_bytes(token))
            found = next((form for form in forms if data.startswith(form, position)), forms[-1])
            position += len(found)
            offsets.append(offsets[-1] + _num_chars(found))
        return offsets[:-1]


class Reply(ABC):
    def __init__(
        self, body: Any, generations: list[Generation], name: str, spelling: Spelling
    ) -> None:
        self.body, self.generations, self.spelling = body, generations, spelling
        self.samples = [sample for generation in generations for sample in generation.samples]
        prefix, kind = self.names()
        self.header: Json = {"id": prefix + uuid.uuid4().hex, "object": kind}
        self.header |= {"created": int(time.time()), "model": name}

    def whole(self) -> Json:
        deliveries = [
            Delivery(number, sample, slice(0, sample.num_ready), sample.finish_reason)
            for number, sample in enumerate(self.samples)
        ]
        return {**self.header, "choices": [*map(self.choice, deliveries)], "usage": self.usage()}

    def opening_choices(self) -> list[Json]:
        """What a stream says before its first token."""
        return []

    def chunk(self, choice: Json) -> Json:
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        return {**self.header, "choices": [choice], **usage}

    def usage_chunk(self) -> Json:
        return {**self.header, "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        prompt, output = sum(len(one.prompt) for one in self.generations), self.num_output_tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }

    def num_output_tokens(self) -> int:
        return sum(sample.num_ready for sample in self.samples)

    @abstractmethod
    def names(self) -> tuple[str, str]:
        """The start of its id, and its kind of object."""

    @abstractmethod
    def choice(self, delivery: Delivery) -> Json: ...


class CompletionReply(Reply):
    body: CompletionBody

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.prompts = self.body.prompts()
        self.ends = [0] * len(self.samples)  # where each choice's next token starts in its text

    def names(self) -> tuple[str, str]:
        return "cmpl-", "text_completion"

    def num_output_tokens(self) -> int:
        return super().num_output_tokens() if self.body.max_tokens else 0

    def choice(self, delivery: Delivery) -> Json:
        number, sample, new, reason = delivery
        echoes = self.body.echo and new.start == 0
        if self.body.max_tokens == 0:  # the engine's one token is left out
            new, reason = slice(0), reason and "length"
        text, tokens = "".join(sample.pieces[new]), sample.token_ids[new]
        found: list[Logprobs | None] = [*sample.logprobs[new]]
        prompt = self._prompt_text(number) if echoes else ""
        choice = {"index": number, "text": prompt + text, "logprobs": None, "finish_reason": reason}
        if self.body.logprobs is None:
            return choice
        lengths = (_num_chars(self.spelling.as_bytes(token)) for token in tokens)
        *offsets, self.ends[number] = accumulate(lengths, initial=self.ends[number] + len(prompt))
        if echoes:
            tokens, found = sample.prompt + tokens, (sample.prompt_logprobs() or []) + found
            offsets = self.spelling.offsets(sample.prompt, prompt) + offsets
        pairs = zip(tokens, found, strict=True)
        logprobs = {
            "tokens": [*map(self.spelling.text, tokens)],
            "token_logprobs": [one and _finite(one[token]) for token, one in pairs],
            "top_logprobs": [one and self._by_spelling(one) for one in found],
            "text_offset": offsets,
        }
        return {**choice, "logprobs": logprobs}

    def _prompt_text(self, number: int) -> str:
        prompt = self.prompts[number // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return self.spelling.tokenizer.decode(prompt, **PLAIN_DECODING)

    def _by_spelling(self, found: Logprobs) -> dict[str, float]:
        best: dict[str, float] = {}
        for token, logprob in _ranked(found):
            best.setdefault(self.spelling.text(token), logprob)  # two may be spelled alike
        return best


class ChatReply(Reply):
    body: ChatBody

    def names(self) -> tuple[str, str]:
        return "chatcmpl-", "chat.completion.chunk" if self.body.stream else "chat.completion"

    def opening_choices(self) -> list[Json]:
        empty = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return [{"index": number, **empty} for number in range(len(self.samples))]

    def choice(self, delivery: Delivery) -> Json:
        number, sample, new, reason = delivery
        role = {} if self.body.stream else {"role": "assistant"}
        message = {**role, "content": "".join(sample.pieces[new])}
        key, logprobs = "delta" if self.body.stream else "message", None
        if self.body.logprobs:
            logprobs = {"content": [*map(self._entry, sample.token_ids[new], sample.logprobs[new])]}
        return {"index": number, key: message, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, token: int, found: Logprobs) -> Json:
        best = [self._token(*pair) for pair in _ranked(found)[: self.body.top_logprobs]]
        return self._token(token, _finite(found[token])) | {"top_logprobs": best}

    def _token(self, token: int, logprob: float) -> Json:
        text, data = self.spelling.text(token), self.spelling.as_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data) or None}


def _ranked(found: Logprobs) -> list[tuple[int, float]]:
    return sorted(((token, _finite(p)) for token, p in found.items()), key=lambda pair: -pair[1])


def _num_chars(data: bytes) -> int:
    """The characters that start in it. In UTF-8, the bytes 10xxxxxx continue one."""
    return sum(byte >> 6 != 0b10 for byte in data)


def _finite(logprob: float) -> float:
    return max(LEAST_LOGPROB, logprob)
