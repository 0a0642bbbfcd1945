"""What tokens cost."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from autokernel.core.errors import SetupError


class Tokens(NamedTuple):
    input: int  # those read from and written to the server's cache included
    output: int  # reasoning included
    cache_read: int = 0
    cache_write: int = 0


Price = tuple[float, float]  # dollars per million input and output tokens
Tariff = Callable[[Tokens], float]  # in dollars

_CACHE_WRITE_SURCHARGE = 0.25


def given_tariff(price: Price) -> Tariff:
    """It names no discount for cached input, so none is counted."""
    if not all(0 <= part < math.inf for part in price):
        raise SetupError("--price takes two numbers that are not negative, such as --price 1.25,10")

    def dollars(tokens: Tokens) -> float:
        inputs = tokens.input + tokens.cache_write * _CACHE_WRITE_SURCHARGE
        return (inputs * price[0] + tokens.output * price[1]) / 1e6

    return dollars


def listed_tariff(provider: str, model: str) -> Tariff | None:
    for seller in (provider, None):  # a compatible server may offer another maker's model
        tariff = partial(_listed_dollars, seller, model)
        try:
            if tariff(Tokens(input=0, output=1)) > 0:  # some entries of the list have no price
                return tariff
        except LookupError:
            continue
    return None


def _listed_dollars(seller: str | None, model: str, tokens: Tokens) -> float:
    import genai_prices  # reads its bundled list; it goes online only through UpdatePrices

    usage = genai_prices.Usage(
        input_tokens=max(tokens.input, tokens.cache_read + tokens.cache_write),
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
    )
    return float(genai_prices.calc_price(usage, model, provider_id=seller).total_price)
