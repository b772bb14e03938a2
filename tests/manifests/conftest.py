import pytest

from tests.manifests.files import events_in, write


@pytest.fixture
def translate(tmp_path):
    """The events of some documents, and their notices as one text."""

    def read(*documents):
        notices = []
        return events_in(write(tmp_path, documents), notify=notices.append), "\n".join(notices)

    return read
