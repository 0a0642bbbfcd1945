"""Every other provider, through litellm."""

import os
import warnings
from types import ModuleType
from typing import Any

from autokernel.core.dialogue import Prompt
from autokernel.core.errors import SetupError
from autokernel.llm import provider
from autokernel.llm.chat_completions import STREAMING, ChatCompletions, messages, read_completion
from autokernel.llm.faults import as_request_error
from autokernel.llm.messages import cached_text
from autokernel.llm.pricing import Tariff, Tokens
from autokernel.llm.provider import Answer

# Otherwise litellm downloads tables when it starts, and reads keys from any .env file that it finds.
_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}


class Lite:
    def __init__(self, name: str, model: str, api_base: str | None, effort: str | None) -> None:
        self._sdk = _import_litellm()
        if name not in self._sdk.provider_list:
            raise SetupError(
                f"--llm {name}/{model}: no provider is called {name}. Use openai/MODEL or anthropic/MODEL, "
                "a provider of litellm's, or openai/MODEL with --api-base URL for a server of your own."
            )
        self._name, self._model, self._api_base = name, f"{name}/{model}", api_base
        self._effort = {"reasoning_effort": effort} if effort else {}
        self.key_variable = f"{name.upper()}_API_KEY"
        if api_base is None:
            found = self._sdk.validate_environment(self._model)
            if not found["keys_in_environment"] and (missing := found["missing_keys"]):
                raise SetupError(f"--llm {self._model} needs {' and '.join(missing)} in the environment.")

    def tariff(self) -> Tariff | None:
        """From litellm's bundled list, which knows each reseller's own prices."""
        if not self._sdk.model_cost.get(self._model, {}).get("output_cost_per_token"):
            return None
        return self._dollars

    def models(self) -> list[str] | None:
        if self._api_base is None or self._name not in self._sdk.openai_compatible_providers:
            return None
        return ChatCompletions(os.environ.get(self.key_variable) or "none", self._api_base, None).models()

    def send(self, model: str, prompt: Prompt, output_limit: int) -> Answer:
        system, user = messages(prompt)
        if "claude" in model:  # other makers cache by themselves
            system["content"] = cached_text(prompt.system)
        # litellm would read a plain body, which a simple server may send, as an empty stream.
        streaming: dict[str, Any] = {} if self._api_base else STREAMING
        with as_request_error():
            response = self._sdk.completion(
                model=self._model,
                messages=[system, user],
                max_tokens=output_limit,
                api_base=self._api_base,
                timeout=provider.SILENCE_S,
                max_retries=0,
                **self._effort,
                **streaming,
            )
        with as_request_error(accepted=True):
            chunks = response if streaming else [response]
            return read_completion(chunk.model_dump(warnings=False) for chunk in chunks)

    def _dollars(self, tokens: Tokens) -> float:
        return sum(
            self._sdk.cost_per_token(
                self._model,
                prompt_tokens=tokens.input,
                completion_tokens=tokens.output,
                cache_read_input_tokens=tokens.cache_read,
                cache_creation_input_tokens=tokens.cache_write,
            )
        )


def _import_litellm() -> ModuleType:
    os.environ.update(_OFFLINE)
    warnings.filterwarnings("ignore", message=".*`ReadOnly` qualifier")  # pydantic, on litellm's types
    import litellm

    litellm.suppress_debug_info = True  # banners on stdout
    litellm.disable_hf_tokenizer_download = True
    return litellm
