"""``ds_overlay compare``, which trains one job on stock DeepSpeed and with the fixes."""


class CompareError(Exception):
    """The comparison can't be made. The message is for the user."""


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."
