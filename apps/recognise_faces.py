"""Classify faces by sparse representation, and plot test faces with the mean of their predicted class."""

import argparse

import h5py
import numpy as np
import skimage.data
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split

import sparsedict as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("faces", nargs="?", help="HDF5 from datasets/labelled_images.py")
parser.add_argument("-o", "--output", default="recognise_faces.png")
arguments = parser.parse_args()

if arguments.faces:
    with h5py.File(arguments.faces) as file:
        faces, labels = file["X"][:].astype(np.float32), file["y"][:]
else:
    # The bundled set has one image per person, so more are synthesized with random illumination and noise.
    rng, labels = np.random.default_rng(0), np.arange(40).repeat(12)
    illumination = 1 + np.tensordot(
        rng.uniform(-1, 1, (len(labels), 2)), np.mgrid[-0.5:0.5:25j, -0.5:0.5:25j], 1
    )
    faces = rng.normal(skimage.data.lfw_subset()[labels] * illumination, 0.15).astype(np.float32)

train_faces, test_faces, y_train, y_test = train_test_split(
    faces, labels, test_size=0.5, stratify=labels, random_state=0
)
model = sd.SparseRepresentationClassifier().fit(train_faces.reshape(len(train_faces), -1), y_train)
y_predicted = model.predict(test_faces.reshape(len(test_faces), -1))
print(
    f"{np.mean(y_predicted == y_test):.1%} of {len(test_faces)} faces correct, {len(model.classes_)} classes"
)

figure = Figure(figsize=(12, 3.4), layout="constrained")
for (face_axes, class_axes), face, predicted_label, true_label in zip(
    figure.subplots(2, 8).T, test_faces, y_predicted, y_test, strict=False
):
    face_axes.imshow(face, cmap="gray")
    class_axes.imshow(train_faces[y_train == predicted_label].mean(axis=0), cmap="gray")
    face_axes.set(title=f"person {true_label}", xticks=[], yticks=[])
    class_axes.set(title=f"predicted {predicted_label}", xticks=[], yticks=[])
figure.savefig(arguments.output)
