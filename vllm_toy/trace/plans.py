"""What a worker set out to check of a request that is to be checked in full.

A report holds the request's records against this plan, and so finds the checks that are still
waiting or were lost, whatever the reason.
"""

from dataclasses import dataclass

PLANS = "requests.jsonl"


@dataclass(frozen=True)
class Plan:
    """A line of `requests.jsonl`. A request's lines add up."""

    request: str
    prompt_tokens: int = 0
    first_position: int | None = None  # The tokens before it came from a cache.
    steps: int = 0  # Each is to be checked in every decoder layer.
    part_tokens: int = 0  # To be judged through the whole model.
    images: int = 0  # Different ones in its prompt.
    images_encoded: int = 0  # The others came from a cache.
    refusal: str | None = None  # An `Ask`, if it asked in vain.
    vision_checks: int = 0  # One for each call of a vision layer that may hold its images.
    left_out: str | None = None  # A `RowSkip`, if the whole model can judge no token of a step.

    def __add__(self, other: "Plan") -> "Plan":
        positions = [x for x in (self.first_position, other.first_position) if x is not None]
        return Plan(
            request=self.request,
            prompt_tokens=max(self.prompt_tokens, other.prompt_tokens),
            first_position=min(positions, default=None),
            steps=self.steps + other.steps,
            part_tokens=self.part_tokens + other.part_tokens,
            images=max(self.images, other.images),
            images_encoded=self.images_encoded + other.images_encoded,
            refusal=self.refusal or other.refusal,
            vision_checks=self.vision_checks + other.vision_checks,
            left_out=self.left_out or other.left_out,
        )


def add_plan(plans: dict[str, Plan], key: str, plan: Plan) -> None:
    plans[key] = plans[key] + plan if key in plans else plan
