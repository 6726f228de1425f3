import pytest

from runtime.domain.text.sizes import format_size, parse_size


@pytest.mark.parametrize("text", ["8GB", "8 gb", " 8G ", "8Gi", "8GiB", "8192MB", "8.0 gigabytes", "8589934592 bytes"])
def test_every_spelling_is_a_power_of_1024(text):
    assert parse_size(text) == 8 * 2**30


@pytest.mark.parametrize("text", ["", "-1GB", "1,5GB", "8 GBs", "1e3MB", "8GB 1MB", "0GB", "512KB", "9" * 50 + "GB"])
def test_an_unclear_or_unusable_size_is_refused(text):
    with pytest.raises(ValueError, match="must be"):
        parse_size(text)


def test_a_number_without_a_unit_is_refused_with_a_suggestion():
    with pytest.raises(ValueError, match='write "8MB" or "8GB"'):
        parse_size("8")


@pytest.mark.parametrize("text", ["1MB", "1.5GB", "50GB", "1024TB"])
def test_formatted_size_round_trips(text):
    assert format_size(parse_size(text)) == text
