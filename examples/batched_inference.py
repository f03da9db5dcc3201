"""A batched inference pool: a model that each worker builds once, and calls on lists of reviews.

With `jetray up` running, from the checkout:

    source .venv/bin/activate
    python examples/batched_inference.py
    jetray worker run examples.batched_inference:Classifier --stream REVIEWS --group classify \\
        --batch 32 --batch-wait 50ms

The script makes the streams and the group, and publishes 100 reviews. Each gets one label in the
stream `LABELS`. Review 13 is not text: it becomes a dead letter, and the rest of its batch goes on.

The model is naive Bayes on a few sentences, so that the example needs no download. For a real one,
load its weights in `__enter__`, and add `--resource GPU=1`.
"""

import asyncio
import math
import os
from collections import Counter
from typing import Self

import nats

from jetray.client import Stream
from jetray.workers import Message, Reject

TRAINING = {
    "positive": ["great tea and quick delivery", "lovely cup works well", "great value love it"],
    "negative": ["broken cup and late delivery", "stale tea tastes awful", "awful value broken"],
}
REVIEWS = ["great cup, love it", "late and broken", "lovely tea", "stale and awful"]


class NaiveBayes:
    """Labels a text by how often its words occur in each label's examples."""

    def __init__(self, examples: dict[str, list[str]]) -> None:
        self._counts = {
            label: Counter(" ".join(texts).split()) for label, texts in examples.items()
        }
        self._vocabulary = len(set().union(*self._counts.values()))

    def predict(self, texts: list[str]) -> list[str]:
        return [max(self._counts, key=lambda label: self._score(label, text)) for text in texts]

    def _score(self, label: str, text: str) -> float:
        counts, words = self._counts[label], text.lower().replace(",", " ").split()
        total = counts.total() + self._vocabulary
        return sum(math.log((counts[word] + 1) / total) for word in words)


class Classifier:
    """The handler. Each worker makes one, and enters it before it takes any message."""

    def __enter__(self) -> Self:
        self.model = NaiveBayes(TRAINING)
        print("the model is ready", flush=True)
        return self

    def __exit__(self, *_: object) -> None:
        del self.model
        print("the model is released", flush=True)

    def __call__(self, messages: list[Message]) -> list[Reject | None]:
        failures: list[Reject | None] = [None] * len(messages)
        readable, texts = [], []
        for place, message in enumerate(messages):
            try:
                texts.append(message.data.decode())
                readable.append(message)
            except UnicodeDecodeError:
                failures[place] = Reject("the review is not text")

        for message, label in zip(readable, self.model.predict(texts), strict=True):
            message.publish(message.subject.replace("reviews.", "labels.", 1), label.encode())
        print(f"labelled a batch of {len(texts)}", flush=True)
        return failures


async def publish_reviews(url: str, count: int = 100) -> None:
    client = await nats.connect(url)
    js = client.jetstream()
    await js.add_stream(name="REVIEWS", subjects=["reviews.*"])
    await js.add_stream(name="LABELS", subjects=["labels.*"])
    await js.add_stream(name="REVIEWS_FAILED", subjects=["failed.reviews"])
    await Stream(client, "REVIEWS").create_group(
        "classify",
        key="tokens:2",
        state=True,  # for `message.publish`
        dead_letter="failed.reviews",
    )
    for number in range(1, count + 1):
        data = b"\xff\xd8" if number == 13 else REVIEWS[number % len(REVIEWS)].encode()
        await js.publish(f"reviews.{number}", data)
    await client.close()


if __name__ == "__main__":
    asyncio.run(publish_reviews(os.environ.get("NATS_URL", "nats://127.0.0.1:4222")))
