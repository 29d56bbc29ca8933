import pytest

from smolpack.launcher.vm_config import Memory

HERE = {"accelerator": "kvm", "QEMU": "9.2.0", "host CPU": "0123456789ab"}


@pytest.mark.parametrize("key", HERE)
def test_memory_saved_under_another_host_is_not_loaded_and_says_why(key):
    assert Memory(HERE, files=None).mismatch(HERE) is None
    other = Memory(HERE | {key: "another"}, files=None)
    assert other.mismatch(HERE) == f"its {key} was another, and here it is {HERE[key]}"
    silent = Memory({name: HERE[name] for name in HERE if name != key}, files=None)
    assert key in silent.mismatch(HERE)


def test_only_the_first_releases_memory_may_have_another_launcher():
    released, here = (
        HERE | {"launcher": "old"},
        HERE | {"launcher": "new", "volume device": "absent"},
    )
    assert Memory(released, files=None).mismatch(here) is None
    assert "volume device" in Memory(released, None).mismatch(here | {"volume device": "present"})
    assert "launcher" in Memory(here | {"launcher": "other"}, files=None).mismatch(here)


def test_memory_from_before_a_device_existed_needs_it_to_be_absent():
    released = Memory(HERE, files=None)
    for device in ("balloon device", "stream disk"):
        assert released.mismatch(HERE | {device: "absent"}) is None
        assert device in released.mismatch(HERE | {device: "present"})
