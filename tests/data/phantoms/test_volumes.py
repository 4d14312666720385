import numpy as np
from scipy import ndimage
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from afpe_monai.data.phantoms import site_phantoms


def test_position_tells_the_class_and_brightness_does_not():
    cases = site_phantoms(160, seed=0).splits["train"]
    classes = [np.argmax(case.target) for case in cases]

    def accuracy(describe):
        features = [describe(case.scan) for case in cases]
        return cross_val_score(KNeighborsClassifier(1), features, classes).mean()

    assert accuracy(lambda volume: ndimage.center_of_mass(volume > 150)) > 0.95
    assert accuracy(lambda volume: np.histogram(volume, 16, (0, 255))[0]) < 0.25
