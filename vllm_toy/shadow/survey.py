"""A model's attention layers, with a tap for each that can be checked."""

from dataclasses import dataclass

from torch import nn

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.runners import Runner
from vllm_toy.shadow.decoder.rotary import RotaryTap
from vllm_toy.shadow.decoder.survey import survey_decoder
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.survey import survey_vision
from vllm_toy.shadow.vision.tap import VisionTap
from vllm_toy.trace.schema import Layer


@dataclass
class Survey:
    layers: list[Layer]
    vision: list[VisionTap]
    decoder: list[DecoderTap]
    rotary: RotaryTap | None

    @classmethod
    def of(cls, model: nn.Module, config: VllmConfig, runner: Runner | None) -> "Survey":
        vision = survey_vision(model, config)
        decoder = survey_decoder(model, config, runner)
        return cls(vision.layers + decoder.layers, vision.taps, decoder.taps, decoder.rotary)

    def install(self, context: Context) -> None:
        for vision_tap in self.vision:
            vision_tap.install(context)
        for decoder_tap in self.decoder:
            decoder_tap.install(context)
        if self.rotary is not None:
            self.rotary.install(context)
