"""Whether an outline in an apical echo can be a left ventricle. A network finds one in any picture."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

AREA = (0.015, 0.45)  # of the frame
LEAST_WALL = 0.5  # of the cavity's outline
MOST_WALL = 3.5  # times the cavity's area
LEAST_VALVE = 0.05  # of the cavity's outline
LEAST_ROUNDNESS = 0.85
MOST_BRIGHTNESS = 0.9  # of the wall's
LEAST_STEADINESS = 0.75


class Chambers(NamedTuple):
    """The masks of one frame."""

    cavity: np.ndarray
    wall: np.ndarray
    atrium: np.ndarray


def find_fault(image: np.ndarray, chambers: Chambers, previous_cavity: np.ndarray) -> str:
    """Why this frame shows no ventricle, or ""."""
    cavity, wall, atrium = chambers
    if not AREA[0] <= cavity.mean() <= AREA[1]:
        return "no cavity of a ventricle's size is found"
    around = ndimage.binary_dilation(cavity, iterations=2) & ~cavity
    if wall[around].mean() < LEAST_WALL:
        return "the cavity has no wall around it"
    if wall.sum() > MOST_WALL * cavity.sum():
        return "the wall is far too thick for the cavity"
    if atrium[around].mean() < LEAST_VALVE:
        return "no atrium adjoins the cavity"
    if _roundness(cavity) < LEAST_ROUNDNESS:
        return "the cavity is not shaped like a ventricle"
    if image[cavity].mean() >= MOST_BRIGHTNESS * image[wall].mean():
        return "the cavity is not darker than its wall"
    if 2 * (cavity & previous_cavity).sum() < LEAST_STEADINESS * (cavity.sum() + previous_cavity.sum()):
        return "the cavity jumps from frame to frame"
    return ""


def _roundness(mask: np.ndarray) -> float:
    """Its area over that of the ellipse with its second moments: 1 for an ellipse, and less otherwise."""
    points = np.argwhere(mask)
    return len(points) / (4 * np.pi * np.sqrt(np.linalg.det(np.cov(points.T) + np.eye(2) / 12)))
