"""Video files, cameras and watched folders in; one result a frame out."""
