"""The arguments and options that several commands share."""

import math
import os
from typing import Any

import click

from shmstage._broker import names
from shmstage._broker.names import Address

name_argument = click.argument("name")
container_option = click.option("--container", "-c", default="", help="The namespace. [default: $SHMSTAGE_CONTAINER]")
filter_option = click.option(
    "--container", "-c", envvar="SHMSTAGE_CONTAINER", help="Only this namespace. [default: $SHMSTAGE_CONTAINER, or all]"
)
all_option = click.option("--all", "-a", "every", is_flag=True, help="Every namespace, whatever the environment says.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Seconds(click.FloatRange):
    """A range of seconds. click's own lets NaN through."""

    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(seconds := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number of seconds.", param, ctx)
        return seconds


def address_of(name: str, container: str) -> Address:
    """The container of that name, or else of that path, which is all that errors can give for a damaged one."""
    address = Address.of(container, name)
    is_path = not os.path.lexists(address.path) and name in names.own_files().containers
    return Address.of_own_file(name) if is_path else address
