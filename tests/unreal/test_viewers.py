"""`tfdist display` and `tfdist visualize`, judged by their pictures."""

import itertools

import gymnasium
import numpy as np
import pytest
from PIL import Image

from tests.helpers import save_with_tf1, tfdist
from tests.unreal.fixtures import CONV1, POLICY, gym_config, random_weights
from tfdist import load_model
from tfdist.unreal import panels, viewers
from tfdist.unreal.environment import make_environment

WHITE, PINK, BLUE = (255, 255, 255), (255, 192, 192), (128, 128, 255)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    always_down = {POLICY[1]: np.float32([0, 99, 0, 0])}
    return save_with_tf1(tmp_path_factory.mktemp("run") / "checkpoint-1", random_weights() | always_down).parent


@pytest.fixture(autouse=True)
def no_screen(monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)


def count(pixels, colour):
    return int((pixels == colour).all(axis=-1).sum())


def test_panels():
    cells = np.zeros((20, 20))
    cells[1, 2] = 0.2
    view = panels.PanelContents(
        np.full((84, 84, 3), 9.0), 3, np.array([0.25, 0.75]), [1.0] * 50, (cells, cells * 10), ([0.1, 0.6, 0.3], 2)
    )
    picture = panels.draw(view)
    assert picture.shape == (400, 440, 3) and (picture[8:92, 8:92] == 9).all()
    assert count(picture[12:92, 112:192], 153) == count(picture[16:20, 120:124], 153) == 16
    assert count(picture[12:92, 212:292], 204) == 16
    assert [count(picture[top : top + 10, 10:120], WHITE) for top in (150, 170)] == [250, 750]
    assert count(picture[200, 150:250], BLUE) == 50
    assert (count(picture[170:180, 310:], WHITE), count(picture[190:200, 310:], PINK)) == (600, 300)


def test_frames_show_the_agent_and_are_never_overwritten(tmp_path, run_dir):
    flags = [f"--checkpoint_dir={run_dir}", "--frame_saving", f"--frame_save_dir={tmp_path}"]
    assert f"checkpoint loaded: {run_dir}/checkpoint-1" in tfdist("display", *flags, "--steps=2").out
    tfdist("display", *flags, "--steps=1", "--use_pixel_change", "False")
    pictures = [np.asarray(Image.open(tmp_path / f"00000{number}.png")) for number in range(3)]
    for picture, row in zip(pictures, (3, 4, 3), strict=True):
        assert count(picture[8 + 12 * row : 20 + 12 * row, 8:20], (0, 255, 0)) == 144
    assert [picture[12:92, 112:192].any() for picture in pictures] == [True, True, False]


def test_recording(tmp_path, run_dir, monkeypatch):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    monkeypatch.chdir(tmp_path)
    tfdist("display", f"--run_dir={run_dir}", "--recording", "--steps=3")
    video = ffmpeg.read_frames("out.mov")
    header = next(video)
    assert (header["size"], header["fps"], len(list(video))) == ((440, 400), 15, 3)


def test_the_window_shows_the_picture_until_it_is_closed(run_dir, monkeypatch):
    pygame = pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []

    def flip():
        shown.append((pygame.display.get_caption()[0], pygame.display.get_surface().get_at((10, 10 + 36))[:3]))
        if len(shown) == 2:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    tfdist("display", f"--checkpoint_dir={run_dir}")
    assert shown == [("UNREAL", (0, 255, 0)), ("UNREAL", (0, 0, 0))]


def test_each_episode_starts_from_nothing(run_dir):
    class SameEveryTime(gymnasium.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=0)

    env = SameEveryTime(make_environment(gym_config("Jackpot")))
    first, *_, next_first = itertools.islice(viewers.play(load_model(run_dir), env, seed=0), 8)
    assert first.values[-1] == next_first.values[-1]
    np.testing.assert_array_equal(first.reward_prediction[0], next_first.reward_prediction[0])


def test_filters(tmp_path, run_dir):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    kernel = random_weights()[CONV1[0]]
    viewers.draw_filters(figure, kernel)
    assert len(figure.axes) == 48 and figure.axes[21].get_title() == "1,5"
    np.testing.assert_array_equal(figure.axes[21].images[0].get_array(), kernel[:, :, 1, 5])
    tfdist("visualize", f"--checkpoint_dir={run_dir}", f"--output={tmp_path / 'new' / 'filters.png'}")
    assert Image.open(tmp_path / "new" / "filters.png").size == (1200, 600)


def test_mistakes(tmp_path, run_dir):
    assert "no screen" in tfdist("display", f"--checkpoint_dir={run_dir}", status=2).err
    assert "--output" in tfdist("visualize", f"--checkpoint_dir={run_dir}", status=2).err
    nothing = tfdist("display", f"--checkpoint_dir={tmp_path}", f"--video={tmp_path}/a.mp4", status=2)
    assert "Could not find old checkpoint" in nothing.err
    save_with_tf1(tmp_path / "model-1", {"other": np.zeros(1)})
    assert "not an UNREAL" in tfdist("visualize", f"--checkpoint_dir={tmp_path}", "--output=a.png", status=2).err
