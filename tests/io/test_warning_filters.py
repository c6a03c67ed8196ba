"""Suppression of decoder warnings in concurrent readers."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from sparsedict.io.errors import ignore_warnings


def test_concurrent_readers_restore_the_warning_filters():
    def suppress_warnings_for(seconds):
        with ignore_warnings():
            time.sleep(seconds)

    expected_filters = list(warnings.filters)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(suppress_warnings_for, (0.02, 0.05)))
    assert warnings.filters == expected_filters
