import numpy as np
from helpers import encode_png, make_images

from steadylearn import Learner

CLASS_NAMES = ["ant", "bee", 7]
EXAMPLES_PER_CLASS = 10


def make_png_images(class_indices, seed=1):
    return [encode_png(image) for image in make_images(class_indices, seed=seed)]


def make_unknown_png_image():
    return encode_png(np.random.default_rng(0).choice(np.uint8([0, 255]), (8, 8, 3)))


def save_frozen_learner(path):
    """Save a learner whose examples have the integer ids 0 to 29."""
    class_indices = list(range(len(CLASS_NAMES))) * EXAMPLES_PER_CLASS
    learner = Learner(model="linear", frozen=True)
    labels = [CLASS_NAMES[index] for index in class_indices]
    learner.learn(make_images(class_indices), labels, ids=range(len(labels)))
    learner.save(path)
    return path


def load_labels(path):
    return dict(Learner.load(path).list_examples())
