"""Data sets on the Hugging Face Hub. `datasets` downloads them, and its Arrow files are read like any others."""

from tunecli.errors import UserError, first_line


def download(name: str, config: str | None) -> dict[str, list[str]]:
    """The files of each split."""
    import datasets

    try:
        splits = datasets.load_dataset(name, config)
    except Exception as error:  # the network, the Hub and each format's parser all have their own
        reason = first_line(error.__cause__ or error if "generating" in str(error) else error).rstrip(".")
        if "config" in reason.lower():
            choices = " ".join(line for line in str(error).splitlines()[1:] if "available configs" in line)
            raise UserError(f"{name}: {reason}. {choices}{'. ' * bool(choices)}Write it as {name}:CONFIG.") from error
        raise UserError(
            f"The file or folder {name} does not exist, and no such data set could be loaded from the Hub: {reason}. "
            "Check the name and the connection; for a private or gated one, run `hf auth login`."
        ) from error
    return {str(split): [file["filename"] for file in rows.cache_files] for split, rows in splits.items()}
