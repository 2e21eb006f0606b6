"""The registry of methods and add-ons, by name."""

from collections.abc import Mapping
from typing import Any

from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.methods.addon import AddOn
from steadylearn.methods.base import Method
from steadylearn.methods.ccl_dc import CCLDC
from steadylearn.methods.der import DERPlusPlus
from steadylearn.methods.dvc import DVC
from steadylearn.methods.er import ER
from steadylearn.methods.er_ace import ERACE
from steadylearn.methods.gsa import GSA
from steadylearn.methods.mir import MIR
from steadylearn.methods.mkd import MKD
from steadylearn.methods.mtd import MTD
from steadylearn.methods.ocm import OCM
from steadylearn.methods.onpro import OnPro
from steadylearn.methods.rar import RAR
from steadylearn.methods.sdp import SDP
from steadylearn.methods.snapshot import SnapshotTeacher
from steadylearn.methods.steady import Steady

METHODS: dict[str, type[Method]] = {
    "steady": Steady,
    "er": ER,
    "rar": RAR,
    "er-ace": ERACE,
    "mir": MIR,
    "der++": DERPlusPlus,
    "dvc": DVC,
    "ocm": OCM,
    "gsa": GSA,
    "onpro": OnPro,
}
"""The built-in methods, by name."""
ADD_ONS: dict[str, type[AddOn]] = {add_on.name: add_on for add_on in (MTD, MKD, SDP, SnapshotTeacher, CCLDC)}
"""The built-in add-ons, by name."""


def parse_method_name(name: str) -> list[str]:
    """Split a method name into the base method and its add-ons.

    Args:
        name: Names joined with "+". After "der++", the joining "+" is optional.

    Returns:
        The base method's name, followed by the add-ons' names.

    Examples:
        >>> parse_method_name("der+++mkd")
        ['der++', 'mkd']
    """
    base_name, *add_on_names = name.split("+")
    if name.startswith(f"{base_name}++"):
        base_name += "++"
    return [base_name, *filter(None, add_on_names)]


def make_method(
    name: str, options: Mapping[str, Any], registry: Mapping[str, type[Method]] = METHODS
) -> Method:
    """Create a method and wrap it in its add-ons.

    Args:
        name: The base method and any add-ons, joined with "+".
        options: The base method's options, and each add-on's options in a table under its name.
        registry: The base methods to choose from.

    Returns:
        The outermost add-on, or the base method if there is none.

    Raises:
        InputError: If a name or an option is invalid, or an add-on is repeated.

    Examples:
        >>> make_method("er+mkd", {"mkd": {"alpha": 0.1}}).own.alpha
        0.1
    """
    base_name, *add_on_names = parse_method_name(name)
    if base_name in ADD_ONS:
        raise InputError(f"{base_name} is an add-on and requires a base method, as in 'er+{base_name}'.")
    if base_name not in registry:
        raise make_unknown_name_error("method", base_name, registry)
    for add_on_name in add_on_names:
        if add_on_name not in ADD_ONS:
            raise make_unknown_name_error("add-on", add_on_name, ADD_ONS)
        if add_on_names.count(add_on_name) > 1:
            raise InputError(f"method={name!r} contains the add-on {add_on_name} twice.")
        if not isinstance(options.get(add_on_name, {}), Mapping):
            raise InputError(f"options.{add_on_name} must be a table, got {options[add_on_name]!r}.")
    method = registry[base_name](**{key: value for key, value in options.items() if key not in add_on_names})
    for add_on_name in add_on_names:
        method = ADD_ONS[add_on_name](method, **options.get(add_on_name, {}))
    return method
