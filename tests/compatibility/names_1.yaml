# What `--help` and `help()` listed in version 1. Each name must stay accepted, whatever its default becomes.

flags:  # with their choices
  demo: --steps --engine=auto|direct|fft|winograd --device --precision=float32|bf16 --threads --overwrite
    --json -q --quiet -v --verbose
  init: --out --zero=background|unlabelled|other --region --voxel-size --axes --input-dtype --overwrite -q
    --quiet -v --verbose
  train: --raw --labels --mask --zero=background|unlabelled|other --region --out --steps --minutes --seed
    --set --workers --preview --voxel-size --axes --input-dtype --engine=auto|direct|fft|winograd --device
    --precision=float32|bf16 --threads --overwrite --json -q --quiet -v --verbose
  infer: --input --output --region --region-of --mask --edge=mirror|valid --normalize=model|none --tta
    --dtype=float32|float64|float16|uint8 --ignore-voxel-size --memory --block
    --engine=auto|direct|fft|winograd --device --precision=float32|bf16 --threads --voxel-size --axes
    --input-dtype --overwrite --chunks --compression=auto|none|gzip --pyramid --zarr-format --zarr-shards
    --scratch --in-place --workers --scheduler --shard --stage --dry-run --json -q --quiet -v --verbose
  segment: --method=agglomerate|components|watershed|mutex --threshold --min-size --singletons=keep|background
    --fragments-per-section --quantile --favour-small --long-range --no-long-range --bias --strides
    --layout=volnet|waterz|znn|elf|boundary|interior --offsets --mask --fragments --graph --save-fragments
    --save-graph --dtype --memory --block --workers --scheduler --shard --stage --dry-run --json --region
    --region-of --voxel-size --axes --input-dtype --overwrite --chunks --compression=auto|none|gzip --pyramid
    --zarr-format --zarr-shards --scratch --in-place --threads -q --quiet -v --verbose
  evaluate: --mask --per-section --tolerance --worst --json --csv
    --method=agglomerate|components|watershed|mutex --threshold --min-size --singletons=keep|background
    --fragments-per-section --quantile --favour-small --long-range --no-long-range --bias --strides
    --layout=volnet|waterz|znn|elf|boundary|interior --offsets --zalis --no-zalis --save-zalis
    --zalis-form=plain|constrained --report --raw --overwrite --memory --block --scratch --region --region-of
    --voxel-size --axes --input-dtype --threads -q --quiet -v --verbose
  view: --raw --labels --at --port --png --overwrite --region --region-of --voxel-size --axes --input-dtype -q
    --quiet -v --verbose
  describe: --patch --set --dot --json --voxel-size --axes --input-dtype -q --quiet -v --verbose
  convert: --dtype --concat=c|z|y|x --mean --region --region-of --voxel-size --axes --input-dtype
    --layout=volnet|waterz|znn|elf|boundary|interior --offsets --to-layout=volnet|waterz|znn|elf --overwrite
    --chunks --compression=auto|none|gzip --pyramid --zarr-format --zarr-shards --scratch --in-place -q
    --quiet -v --verbose
  import-znn: --weights --config --dataset --out --overwrite -q --quiet -v --verbose
  export: --overwrite -q --quiet -v --verbose
  bench: --net=unet|n4|zinet --job=inference|training --runs --engine=auto|direct|fft|winograd --device
    --precision=float32|bf16 --threads --json -q --quiet -v --verbose

functions:  # the arguments before * may be given by position
  affinities_from_labels: labels * offsets
  convert: input output * region dtype chunks concat mean voxel_size axes layout to_layout overwrite progress
  evaluate: prediction truth * mask per_section tolerance voxel_size worst method thresholds offsets layout
    threads
  export: model output * overwrite
  import_znn: net out * weights config dataset overwrite
  infer: model input output * block memory edge normalize region region_of mask tta dtype voxel_size
    ignore_voxel_size axes input_dtype engine device precision threads overwrite scratch chunks zarr_shards
    workers scheduler shard stage dry_run progress
  load_model: path * engine device precision threads
  read_volume: name * region axes input_dtype
  segment: affinities output * method threshold offsets voxel_size layout mask fragments fragments_per_section
    quantile favour_small long_range bias strides min_size singletons threads block memory region region_of
    dtype axes input_dtype overwrite scratch chunks zarr_shards workers scheduler shard stage dry_run progress
  train: spec * raw labels mask zero region voxel_size axes input_dtype out steps minutes seed overrides
    overwrite preview workers engine device precision threads progress
  write_volume: name array * voxel_size offset offsets chunks overwrite
  zalis: affinities labels constrained * offsets layout mask normalization threads
