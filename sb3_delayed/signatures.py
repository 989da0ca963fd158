"""Full constructor signatures for classes that add keywords to an SB3 algorithm."""

import inspect
from collections.abc import Iterator


def iterate_constructor_parameters(cls: type) -> Iterator[list[inspect.Parameter]]:
    """
    Yield the parameters of each constructor in the MRO of ``cls``, up to the first that has no ``**kwargs``.

    :param cls: the class to inspect
    """
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            yield parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                return


def inherit_signature[Class: type](cls: Class) -> Class:
    """
    Set ``cls.__signature__`` to the base algorithm's parameters, followed by the keywords that ``cls`` adds.

    :param cls: the class to decorate
    """
    *added_parameters, base_parameters = iterate_constructor_parameters(cls)
    keywords: dict[str, inspect.Parameter] = {}
    for parameters in added_parameters:
        keywords |= {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in keywords}
    cls.__signature__ = inspect.Signature([*base_parameters, *keywords.values()])  # type: ignore[attr-defined]
    return cls
