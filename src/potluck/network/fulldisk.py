"""Tell a full disk, which is waited out, from an error that would only come again."""

import errno
import re

from potluck.network.connection import causes

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FROM_RUST = re.compile(r"\(os error (\d+)\)")
"""safetensors and tokenizers give the number only in their message."""


def is_full_disk(error: BaseException) -> bool:
    return any(_number(cause) in _NO_ROOM for cause in causes(error))


def _number(error: BaseException) -> int | None:
    if found := _FROM_RUST.search(str(error)):
        return int(found[1])
    return error.errno if isinstance(error, OSError) else None
