"""A model's attention layers, with a tap for each that can be checked."""

from dataclasses import dataclass

from torch import nn

from vllm_toy.integration.engine import VllmConfig
from vllm_toy.integration.runners import Runner
from vllm_toy.reference.refusal import OwnError
from vllm_toy.shadow.decoder.rotary import RotaryTap
from vllm_toy.shadow.decoder.survey import survey_decoder
from vllm_toy.shadow.decoder.tap import DecoderTap
from vllm_toy.shadow.tap import Context
from vllm_toy.shadow.vision.survey import survey_vision
from vllm_toy.shadow.vision.tap import EncoderTap
from vllm_toy.trace.schema import Layer


@dataclass
class Discovery:
    layers: list[Layer]
    vision: list[EncoderTap]
    decoder: list[DecoderTap]
    rotaries: list[RotaryTap]
    errors: list[OwnError]  # Those that the survey went on after.

    @classmethod
    def of(
        cls, model: nn.Module, config: VllmConfig, runner: Runner | None, text_config: object
    ) -> "Discovery":
        """`text_config` is the text model's configuration before the model could change it."""
        vision = survey_vision(model, config)
        decoder = survey_decoder(model, config, runner, text_config)
        layers = vision.layers + decoder.layers
        return cls(layers, vision.taps, decoder.taps, decoder.rotaries, decoder.errors)

    def install(self, context: Context) -> None:
        for vision_tap in self.vision:
            vision_tap.install(context)
        for decoder_tap in self.decoder:
            decoder_tap.install(context)
        for rotary_tap in self.rotaries:
            rotary_tap.install(context)
