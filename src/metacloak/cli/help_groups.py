"""A `--help` that lists the everyday options first and the research options in their own group."""

from typing import Any

from typer.core import TyperCommand

_RESEARCH_FLAGS = {
    "--audit-set",
    "--colour-bound",
    "--face-detector",
    "--face-model",
    "--judge",
    "--method",
    "--metric",
    "--model",
    "--precision",
    "--purify",
    "--radius",
    "--ray",
    "--seed",
    "--seeds",
    "--set",
    "--share",
    "--steps",
    "--transform",
    "--upscaler",
    "--vae",
    "--victim",
}
_RESEARCH_FLAGS_BY_COMMAND = {"protect": {"--reference"}}
_FLAG_COLUMN_WIDTH = 24


class GroupedHelpCommand(TyperCommand):
    """A command whose plain-text help has two groups of options."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Return the words of the usage line for the context `ctx`, without Typer's braces."""
        arguments = [item for item in self.get_params(ctx) if item.param_type_name == "argument"]
        return ["[OPTIONS]", *(item.metavar or str(item.name).upper() for item in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the parameters of the context `ctx` to `formatter`, group by group."""
        research_flags = _RESEARCH_FLAGS | _RESEARCH_FLAGS_BY_COMMAND.get(self.name or "", set())
        arguments, everyday_options, research_options = [], [], []
        for parameter in self.get_params(ctx):
            help_record = parameter.get_help_record(ctx)
            if help_record is None:
                continue
            if parameter.param_type_name == "argument":
                arguments.append((parameter.metavar or help_record[0], help_record[1]))
            elif research_flags.isdisjoint(parameter.opts):
                everyday_options.append(help_record)
            else:
                research_options.append(help_record)
        groups = {
            "Arguments": arguments,
            "Options": everyday_options,
            "Research options": research_options,
        }
        for title, help_records in groups.items():
            if help_records:
                with formatter.section(title):
                    formatter.write_dl(help_records, col_max=_FLAG_COLUMN_WIDTH)
