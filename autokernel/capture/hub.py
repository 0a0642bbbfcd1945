"""Reads from a Hugging Face model's configuration how to build it and what it takes. Lives in a Worker."""

import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from autokernel.capture.model_file import user_code
from autokernel.capture.recipe import Input, Recipe, path_expression
from autokernel.core.errors import SetupError

_TOKENS, _DECODER_TOKENS, _PROMPT_TOKENS = 128, 16, 77
_PIXELS = 224
_SAMPLES = 16_000  # a second of speech
_TIMESTEPS = 1000


class Hub:
    def recipe(self, name: str, given: Sequence[Input]) -> Recipe:
        """`name` is a repository or a folder. `given` inputs change the guessed ones, or add to them."""
        self._name, self._given = name, given
        self._title = f"hf:{name}"
        self._absent: dict[str, str] = {}  # why, by file
        self._location = f"str({path_expression(Path(name))})" if Path(name).is_dir() else repr(name)
        with user_code(Path(self._title), "reading its configuration or importing its library"):
            config = self._read("config.json")
            if config is None and (unet := self._read("unet/config.json")):
                return self._diffusers(unet, 'subfolder="unet"')
            if config is None:
                raise SetupError(
                    f"Found no config.json for {self._title}: {self._absent['config.json']}\n"
                    "Check its name and the network, or write a model file for it."
                )
            if "_class_name" in config:
                return self._diffusers(config)
            return self._timm(config) if "pretrained_cfg" in config else self._transformers()

    def _read(self, file: str) -> dict[str, Any] | None:
        from huggingface_hub import errors, hf_hub_download

        path = Path(self._name, file)
        try:
            path = path if Path(self._name).is_dir() else Path(hf_hub_download(self._name, file))
            return json.loads(path.read_bytes())
        except (FileNotFoundError, errors.EntryNotFoundError) as error:  # also with no network
            self._absent[file] = " ".join(str(error).split())[:400]
            return None

    def _timm(self, config: dict[str, Any]) -> Recipe:
        import timm  # noqa: F401  so that its absence is told before a file is written

        is_local = Path(self._name).is_dir()
        name = f'"local-dir:" + {self._location}' if is_local else repr(f"hf-hub:{self._name}")
        image = Input(name="x", shape=(1, *config["pretrained_cfg"]["input_size"]))
        inputs = self._with_given([image])
        arguments = name, "pretrained=True"
        return Recipe(
            title=self._title, module="timm", builder="create_model", arguments=arguments, inputs=inputs
        )

    def _diffusers(self, config: dict[str, Any], *options: str) -> Recipe:
        import diffusers

        kind, size = config["_class_name"], config.get("sample_size") or 32
        plane = size if isinstance(size, list) else [size] * (1 if "1D" in kind else 2)
        guesses = [
            Input(name="sample", shape=(1, config.get("in_channels", 3), *plane)),
            Input(name="timestep", shape=(1,), dtype="int64", below=_TIMESTEPS),
        ]
        if isinstance(width := config.get("cross_attention_dim"), int):
            guesses.append(Input(name="encoder_hidden_states", shape=(1, _PROMPT_TOKENS, width)))
        return self._pretrained("diffusers", getattr(diffusers, kind), options, guesses)

    def _transformers(self) -> Recipe:
        import transformers

        config = transformers.AutoConfig.from_pretrained(self._name, trust_remote_code=False)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        kind = kind or transformers.MODEL_MAPPING[type(config)]
        guesses = list(self._guesses(config, kind))
        recipe = self._pretrained("transformers", kind, ["dtype=torch.float32"], guesses)
        shapes = {each.name: each.shape for each in recipe.inputs}
        takes, settled = inspect.signature(kind.forward).parameters, {}
        if "input_ids" in shapes and "attention_mask" in takes and "attention_mask" not in shapes:
            settled["attention_mask"] = f"torch.ones({shapes['input_ids']}, dtype=torch.int64)"
        if "use_cache" in takes:
            settled["use_cache"] = "False"
        return recipe.model_copy(update={"settled": settled})

    def _guesses(self, config: Any, kind: Any) -> Iterator[Input]:
        main, text = kind.main_input_name, config.get_text_config(decoder=True)
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        pairs_text_and_image = hasattr(config, "vision_config") and not kind.can_generate()
        if main == "input_ids" or pairs_text_and_image:
            length = min(_TOKENS, getattr(text, "max_position_embeddings", None) or _TOKENS)
            length = length if length > 0 else _TOKENS  # XLNet says -1
            yield Input(name="input_ids", shape=(1, length), dtype="int64", below=text.vocab_size)
        if main == "pixel_values" or pairs_text_and_image:
            shape = 1, getattr(vision, "num_channels", 3), *self._image_size(vision)
            yield Input(name="pixel_values", shape=shape)
        if main == "input_features" and hasattr(config, "num_mel_bins"):
            yield Input(name=main, shape=(1, config.num_mel_bins, 2 * config.max_source_positions))
        if main == "input_values":
            is_spectrogram = config.model_type == "audio-spectrogram-transformer"
            frames = (config.max_length, config.num_mel_bins) if is_spectrogram else (_SAMPLES,)
            yield Input(name=main, shape=(1, *frames))
        if config.is_encoder_decoder and hasattr(text, "vocab_size"):
            yield Input(
                name="decoder_input_ids", shape=(1, _DECODER_TOKENS), dtype="int64", below=text.vocab_size
            )

    def _image_size(self, config: Any) -> Sequence[int]:
        """What its preprocessor hands over, which need not be what it was trained on."""
        preprocessor = self._read("preprocessor_config.json") or {}
        cropped = preprocessor.get("do_center_crop", True) and preprocessor.get("crop_size")
        size = cropped or preprocessor.get("size") or getattr(config, "image_size", _PIXELS)
        if isinstance(size, dict):
            return [size.get(side) or size.get("shortest_edge", _PIXELS) for side in ("height", "width")]
        return [size, size] if isinstance(size, int) else size

    def _pretrained(self, module: str, kind: Any, options: Sequence[str], guesses: list[Input]) -> Recipe:
        takes = list(inspect.signature(kind.forward).parameters.values())[1:]
        inputs = self._with_given([each for each in guesses if each.name in {p.name for p in takes}])
        required = [p.name for p in takes if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        named = {each.name for each in inputs}
        main = getattr(kind, "main_input_name", None) or takes[0].name
        if missing := [name for name in dict.fromkeys([main, *required]) if name not in named]:
            raise SetupError(
                f"{self._title}: its configuration does not say what {kind.__name__} takes as "
                f"{' and '.join(missing)}. Add --input {missing[0]}=SHAPE, or write a model file."
            )
        builder, arguments = f"{kind.__name__}.from_pretrained", (self._location, *options)
        return Recipe(title=self._title, module=module, builder=builder, arguments=arguments, inputs=inputs)

    def _with_given(self, guesses: list[Input]) -> tuple[Input, ...]:
        inputs = {each.name: each for each in guesses}
        for position, given in enumerate(self._given):
            if given.name is None and position >= len(guesses):
                raise SetupError(
                    f"{self._title}: name each --input after the first {len(guesses)}: NAME=SHAPE."
                )
            name = given.name or guesses[position].name
            guess = inputs.get(name) if given.dtype is None else None
            inputs[name] = (guess or given).model_copy(update={"name": name, "shape": given.shape})
        return tuple(inputs.values())
