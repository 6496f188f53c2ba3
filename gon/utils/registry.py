"""Decoders, losses, bottlenecks and priors are chosen, and stored, by name."""

from typing import Any, ClassVar, Self

from gon.utils.errors import GonError, format_option


class Registry:
    """A base class with `option="prior"` starts a registry; a subclass with `name=` joins it."""

    option: ClassVar[str]
    registry: ClassVar[dict[str, Any]]
    name: ClassVar[str]

    def __init_subclass__(cls, option: str = "", name: str = "") -> None:
        super().__init_subclass__()
        if option:
            cls.option, cls.registry = option, {}
        if name:
            cls.name, cls.registry[name] = name, cls

    @classmethod
    def named(cls, name: str) -> type[Self]:
        if name not in cls.registry:
            names = ", ".join(other for other in cls.registry if other != "custom")
            raise GonError(
                f"{format_option(cls.option)} must be one of {names}, not {name!r}. To use a "
                "subclass of your own, import it first; see docs/tutorial.md"
            )
        return cls.registry[name]
