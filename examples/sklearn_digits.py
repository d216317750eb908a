"""scikit-learn, unchanged, fits digits that live on a worker: python examples/sklearn_digits.py"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs this set before SciPy is imported

import numpy as np
import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import eagermesh as em

TRAINING = 1400


def classify(images, labels):
    pca = PCA(n_components=30, svd_solver="full").fit(images[:TRAINING])
    features = pca.transform(images)
    lda = LinearDiscriminantAnalysis().fit(features[:TRAINING], labels[:TRAINING])
    return pca.components_, lda.coef_, lda.predict(features[TRAINING:])


images, labels = load_digits(return_X_y=True)
expected = classify(images, labels)

with em.LocalCluster(1) as cluster, em.connect(cluster), sklearn.config_context(array_api_dispatch=True):
    results = classify(*(em.asarray(data, device="/job:worker/task:0") for data in (images, labels)))
    for name, result, wanted in zip(
        ["PCA components", "LDA coefficients", "predictions"], results, expected, strict=True
    ):
        print(f"{name} on {result.device} differ from NumPy's by {np.abs(result.numpy() - wanted).max():.1e}")
    print(f"held-out accuracy: {float(em.mean(results[-1] == labels[TRAINING:])):.1%}")
