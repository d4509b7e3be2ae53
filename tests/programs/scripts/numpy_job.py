"""Array work of the usual kinds, for as many rounds as the argument says."""

import sys

import numpy

random = numpy.random.default_rng(1)


def normalize(points):
    return (points - points.mean(axis=0)) / points.std(axis=0)


def cluster(points):
    centres = points[:8]
    for _ in range(3):
        nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        centres = numpy.array([points[nearest == it].mean(axis=0) for it in range(8)])
    return centres


def analyse(points):
    numpy.linalg.svd(points.T @ points)
    numpy.fft.rfft(numpy.sort(points, axis=0), axis=0)
    numpy.apply_along_axis(lambda row: numpy.exp(row).max(), 1, points[:300])


for _ in range(int(sys.argv[1])):
    data = normalize(random.normal(size=(2000, 64)))
    cluster(data)
    analyse(data)
