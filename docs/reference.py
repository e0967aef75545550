"""Write the command and API references from the code: python -m docs.reference

The tests compare the pages with this output, so any change to the public surface shows in a diff.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import typer

from lifestream.cli.app import app

MODULES = "lifestream", "lifestream.algebra", "lifestream.datasets", "lifestream.plots"

COMMANDS_HEAD = """# Commands

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | A failure of the disk, network or cluster, or a damaged store |
| 2 | Bad input or usage |
| 3 | A drift, an anomaly or a silent inbox |

Results go to standard output, and progress, notes and errors to standard error. With `--json` the
result is one object. Where a [Python method](api.md) of the same name returns something with a
`to_dict()`, it is that; `history` gives its Dataset as a list of `findings`.
"""

API_HEAD = """# Python API

These names, and [the flows](scheduling.md#the-flows), are the public interface. Every other module
is internal. [Results](#results) are returned to you, and are not for importing or constructing.
"""


def commands(group, path="lifestream"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def option_row(option):
    names = " / ".join([*option.opts, *option.secondary_opts])
    value = option.metavar or "|".join(map(str, option.type_descriptor.choices or ()))
    value = value.replace("|", "\\|")
    shown = option.show_default if isinstance(option.show_default, str) else option.default
    default = "" if isinstance(shown, bool | None) else f" Default: `{shown}`."
    usage = f"{names} {value}".strip()
    return f"| `{usage}` | {option.help}{' Required.' if option.required else default} |"


def commands_page():
    """Groups of options that several commands share are listed once, at the end."""
    panels, users = {}, {}
    found = dict(commands(typer.main.get_command(app)))
    for name, command in found.items():
        panels[name] = {}
        for option in command.params:
            if option.param_type_name == "option" and option.name != "json":
                panels[name].setdefault(option.rich_help_panel, []).append(option_row(option))
        for title, rows in panels[name].items():
            users.setdefault(title, []).append(rows)
    shared = {
        title: lists[0]
        for title, lists in users.items()
        if title and sum(set(lists[0]) <= set(rows) for rows in lists) > 1
    }
    parts = [COMMANDS_HEAD]
    for name, command in found.items():
        given = [p for p in command.params if p.param_type_name == "argument"]
        words = [(p.metavar or p.name.upper()).strip("[]") for p in given]
        usage = [w if p.required else f"[{w}]" for w, p in zip(words, given, strict=True)]
        usage += ["[--json]" for p in command.params if p.name == "json"]
        parts += [f"## {name.removeprefix('lifestream ')}\n", f"`{' '.join([name, *usage])}`\n"]
        parts.append(inspect.cleandoc(command.help) + "\n")
        mine = panels[name]
        taken = {t: rows for t, rows in shared.items() if set(rows) <= set(mine.get(t, ()))}
        own = [row for t, rows in mine.items() for row in rows if row not in taken.get(t, ())]
        parts += [table(own)] if own else []
        links = [f"[{t.lower()}](#{anchor(t)})" for t in taken]
        parts += [f"Shared options: {', '.join(links)}.\n"] if links else []
    parts.append("## Shared options\n")
    for title, rows in shared.items():
        parts += [f"### {title}\n", table(rows)]
    return "\n".join(parts)


def table(rows):
    return "\n".join(["| Option | Meaning |", "|---|---|", *rows, ""])


def anchor(title):
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def prose(thing):
    """A NumPy docstring as Markdown, without its examples."""
    text = inspect.cleandoc(thing.__doc__ or "")
    summary, *sections = re.split(r"^(\w+)\n-+\n", text, flags=re.M)
    parts = [summary.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title != "Examples":
            entries = re.findall(r"^(\S.*)((?:\n +.*)*)", body, re.M)
            items = [f"- `{head}` {' '.join(rest.split())}".rstrip() for head, rest in entries]
            parts.append("\n".join([f"{title}:\n", *items]))
    return "\n\n".join(parts) + "\n"


def call(name, function):
    given = list(inspect.signature(function).parameters.values())
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "context")]
    return f"`{name}{inspect.Signature(bare)}`"


def members(kind):
    """The public methods and properties that this project, not a base class, defines."""
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("lifestream")]
    return {
        name: member.fget if isinstance(member, property) else member
        for base in own
        for name, member in vars(base).items()
        if not name.startswith("_") and (isinstance(member, property) or inspect.isfunction(member))
        if not name.endswith("_request")  # scikit-learn's metadata routing
    }


def records(thing):
    """The dataclasses that a function returns, or that a dataclass's public fields hold."""
    owners = thing.__mro__ if inspect.isclass(thing) else [inspect.unwrap(thing)]
    for owner in owners:
        for name, hint in inspect.get_annotations(owner).items():
            if name == "return" or (inspect.isclass(owner) and not name.startswith("_")):
                scope = vars(import_module(owner.__module__))
                for word in re.findall(r"\w+", str(hint)):
                    kinds = get_args(scope.get(word)) or [scope.get(word)]  # it may name a union
                    yield from filter(dataclasses.is_dataclass, kinds)


def home(kind):
    exported = any(kind.__name__ in import_module(module).__all__ for module in MODULES)
    return anchor(kind.__name__) if exported else "results"


def describe(name, thing, returned):
    if inspect.isfunction(thing):
        kinds = list(records(thing))
        returned += kinds
        links = ", ".join(f"[{kind.__name__}](#{home(kind)})" for kind in kinds)
        yield f"**{call(name, thing)}**{links and ' → ' + links}\n"
        yield prose(thing)
        return
    made = not issubclass(thing, Exception) and name != "Store.hmm"
    yield f"### {name}\n"
    yield from [call(name, thing) + "\n"] if made else []
    yield prose(thing)
    for title, member in members(thing).items():
        if not isinstance(getattr(thing, title), property):
            yield from describe(f"{name}.{title}", member, returned)
        elif not title.endswith("_"):  # fitted attributes are in the class's own text
            yield f"**`{name}.{title}`** {prose(member)}"


def api_page():
    from lifestream.pipeline.hmm.accessor import HiddenStates

    parts, returned, listed = [API_HEAD], [], []
    for module in map(import_module, MODULES):
        parts.append(f"## {module.__name__}\n")
        things = {name: getattr(module, name) for name in module.__all__}
        things |= {"Store.hmm": HiddenStates} if "Store" in things else {}
        listed += things.values()
        for name in sorted(things, key=lambda name: place(name, things[name])):
            parts += describe(name, things[name], returned)
    rows = []
    for kind in returned:  # which grows as fields name further kinds
        if kind not in listed:
            listed.append(kind)
            returned += records(kind)
            names = [f.name for f in dataclasses.fields(kind) if not f.name.startswith("_")]
            for name in members(kind):
                names.append(name if isinstance(getattr(kind, name), property) else f"{name}()")
            title = kind.__name__ + " (hidden states)" * (".hmm." in kind.__module__)
            rows.append(f"| {title} | {', '.join(f'`{name}`' for name in names)} |")
    parts += ["## Results\n", "| Result | Attributes |\n|---|---|\n" + "\n".join(rows) + "\n"]
    return re.sub(r"\n{3,}", "\n\n", re.sub(r" +\n", "\n", "\n".join(parts)))


def place(name, thing):
    """Functions, then classes, then errors."""
    return inspect.isclass(thing), inspect.isclass(thing) and issubclass(thing, Exception), name


PAGES = {"commands.md": commands_page, "api.md": api_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), encoding="utf-8")
