"""Small checkpoints that hear, each with a byte tokenizer and a processor of our making."""

import transformers as tf

from tests.support.checkpoints import TEXT
from tests.support.vision_checkpoints import byte_tokenizer, chat_template, randomise_vision

# What stands for one sound in a prompt.
PLACEHOLDERS = {
    "qwen2_audio": "<|audio_bos|><|AUDIO|><|audio_eos|>",
    "glmasr": "<|begin_of_audio|><|pad|><|end_of_audio|>",
    "audioflamingo3": "<sound>",
    "granite_speech": "<|audio|>",
}
_MELS = 32
_ENCODER = {
    "num_mel_bins": _MELS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def _whisper_features():
    """As released, they pad each sound to 30 seconds."""
    return tf.WhisperFeatureExtractor(feature_size=_MELS, return_attention_mask=True)


def _qwen2_audio():
    names = ("audio_bos_token", "audio_token", "audio_eos_token")
    marks = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")
    tokenizer = byte_tokenizer(dict(zip(names, marks, strict=True)))
    encoder = {
        "model_type": "qwen2_audio_encoder",
        "num_mel_bins": _MELS,
        "d_model": 64,
        "encoder_ffn_dim": 128,
        "encoder_layers": 2,
        "encoder_attention_heads": 2,
    }
    config = tf.Qwen2AudioConfig(
        audio_config=encoder,
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_index=tokenizer.audio_token_id,
    )
    processor = tf.Qwen2AudioProcessor(_whisper_features(), tokenizer)
    return tf.Qwen2AudioForConditionalGeneration(config), processor


def _glmasr():
    names = ("audio_bos_token", "audio_token", "audio_eos_token")
    marks = ("<|begin_of_audio|>", "<|pad|>", "<|end_of_audio|>")
    tokenizer = byte_tokenizer(dict(zip(names, marks, strict=True)))
    config = tf.GlmAsrConfig(
        audio_config=_ENCODER | {"intermediate_size": 256},  # Its projector joins four frames.
        text_config=TEXT | {"model_type": "llama"},
        audio_token_id=tokenizer.audio_token_id,
        tie_word_embeddings=False,
    )
    processor = tf.GlmAsrProcessor(_whisper_features(), tokenizer)
    return tf.GlmAsrForConditionalGeneration(config), processor


def _audioflamingo3():
    tokenizer = byte_tokenizer({"audio_token": "<sound>"})
    config = tf.AudioFlamingo3Config(
        audio_config=dict(_ENCODER),
        text_config=TEXT | {"model_type": "qwen2"},
        audio_token_id=tokenizer.audio_token_id,
    )
    processor = tf.AudioFlamingo3Processor(_whisper_features(), tokenizer)
    return tf.AudioFlamingo3ForConditionalGeneration(config), processor


def _granite_speech():
    tokenizer = byte_tokenizer({"audio_token": "<|audio|>"})
    projector = {
        "model_type": "blip_2_qformer",
        "hidden_size": 64,
        "encoder_hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "cross_attention_frequency": 1,
    }
    config = tf.GraniteSpeechConfig(
        encoder_config={"num_layers": 2, "hidden_dim": 64, "num_heads": 2, "context_size": 40},
        projector_config=projector,
        text_config=TEXT | {"model_type": "granite", "attention_multiplier": 32**-0.5},
        audio_token_index=tokenizer.audio_token_id,
        has_lora_adapter=False,
        tie_word_embeddings=False,
    )
    processor = tf.GraniteSpeechProcessor(tf.GraniteSpeechFeatureExtractor(), tokenizer)
    return tf.GraniteSpeechForConditionalGeneration(config), processor


AUDIO_MODELS = {
    "qwen2_audio": _qwen2_audio,
    "glmasr": _glmasr,
    "audioflamingo3": _audioflamingo3,
    "granite_speech": _granite_speech,
}


def write_audio_model(folder, family, seed=0):
    """Write one of `AUDIO_MODELS`."""
    model, processor = AUDIO_MODELS[family]()
    randomise_vision(model, seed).save_pretrained(folder)
    processor.chat_template = chat_template(PLACEHOLDERS[family])
    processor.save_pretrained(folder)
