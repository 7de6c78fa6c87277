import volnet


def segment_files(affinities, output, write_options, threads):
    return volnet.segment(affinities, output, overwrite=write_options.overwrite, threads=threads)
