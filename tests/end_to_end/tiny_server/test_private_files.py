"""Other users of the machine cannot reach what a running server writes."""

from pathlib import Path


def test_rays_logs_are_under_a_folder_that_only_its_user_can_enter(server):
    [raylet] = server.named("raylet/raylet")
    [session] = {Path(word.partition("=")[2]) for word in raylet.cmdline() if word.startswith("--session_dir=")}
    assert list(session.glob("logs/worker-*.err"))
    assert any(folder.stat().st_mode & 0o077 == 0 for folder in (session, *session.parents))
