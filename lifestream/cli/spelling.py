"""Options as a command spells them."""

from lifestream_storage.messages import Option

_FLAGS = {
    Option("changed", "replace"): "--replace",
    Option("changed", "add"): "--add",
    Option("keep_rows", False): "--no-rows",
    Option("n_components"): "-k",
}


def as_flag(option: Option) -> str:
    flag = _FLAGS.get(Option(option.name), "--" + option.name.replace("_", "-"))
    return _FLAGS.get(option, flag if option.value in (None, True) else f"{flag} {option.value}")
